//! Rewrites that give a convolutional network less to compute. They follow `inline`, so a matrix is a plain view.

mod excitation;
mod thin;
mod upsampling;

pub use thin::sum_taps_last;
use unstall_ir::{DType, Dim, Graph, Operand, Tensor};

use crate::analysis::as_view;
use crate::{Options, inline, prune};

pub fn simplify(graph: &mut Graph, options: &Options) {
    upsampling::fold_into_convolutions(graph);
    if excitation::scale_weights(graph, options.narrow.is_some()) {
        prune::prune(graph);
        inline::inline(graph);
    }
}

/// A matrix that is a constant of floats, which no codes stand behind.
struct Weights {
    tensor: Tensor,
    offset: i64,
    /// The extent and the stride of each axis.
    axes: Vec<(i64, i64)>,
}

impl Weights {
    fn constant<'a>(graph: &'a Graph, matrix: &Operand) -> Option<&'a Tensor> {
        let tensor = graph[as_view(&matrix.expr)?.0].constant.as_ref()?;
        (tensor.dtype().computed() == DType::F32 && tensor.encoding().is_none()).then_some(tensor)
    }

    fn of(graph: &Graph, matrix: &Operand) -> Option<Self> {
        let (tensor, (value, index)) = (Self::constant(graph, matrix)?.clone(), as_view(&matrix.expr)?);
        let (offset, strides) = Dim::flatten(&index, &graph[value].shape).affine(matrix.shape.len())?;
        let axes = matrix.shape.iter().zip(strides).map(|(extent, stride)| extent.as_const().zip(stride.as_const()));
        Some(Self { tensor, offset: offset.as_const()?, axes: axes.collect::<Option<_>>()? })
    }

    /// In row-major order.
    fn numbers(&self) -> Vec<f32> {
        let places = |axes: &[(i64, i64)]| {
            axes.iter().fold(vec![0], |outer: Vec<i64>, &(extent, stride)| {
                outer.into_iter().flat_map(|at| (0..extent).map(move |i| at + i * stride)).collect()
            })
        };
        let (all, rows, row) = (self.tensor.to_f32(), places(&self.axes[..1]), places(&self.axes[1..]));
        let (all, row) = (&all, &row);
        rows.into_iter().flat_map(|start| row.iter().map(move |at| all[(self.offset + start + at) as usize])).collect()
    }
}

/// New weights, which are computed when they are first read.
fn derived(dtype: DType, shape: Vec<usize>, numbers: impl FnOnce() -> Vec<f32> + Send + 'static) -> Tensor {
    use half::vec::HalfFloatVecExt;
    Tensor::deferred(dtype, shape, move || match dtype {
        DType::F16 => bytemuck::cast_slice(&Vec::<half::f16>::from_f32_slice(&numbers())).to_vec(),
        DType::BF16 => bytemuck::cast_slice(&Vec::<half::bf16>::from_f32_slice(&numbers())).to_vec(),
        _ => bytemuck::cast_slice(&numbers()).to_vec(),
    })
}
