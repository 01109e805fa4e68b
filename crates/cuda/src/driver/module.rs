//! Loaded code, and kernels with their parameters.

use std::ffi::{CString, c_void};
use std::mem::zeroed;
use std::ptr::null_mut;

use cudarc::driver::sys;
use unstall_cuda_kernels::launch::{Launch, TensorMap};
use unstall_host::nvtx::Label;

use super::{Device, Stream, cu};
use crate::{Error, Result};

pub struct Module {
    device: &'static Device,
    raw: sys::CUmodule,
}

/// Valid while its module lives.
#[derive(Clone, Copy, PartialEq)]
pub struct Function(sys::CUfunction);

// SAFETY: the driver lets any thread use a module and its functions.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Module {
    pub fn load(device: &'static Device, cubin: &[u8]) -> Result<Self> {
        let _bound = device.bind_relaxed()?;
        let mut raw = null_mut();
        // SAFETY: the image is NVRTC's, and the cache has checked that it is whole.
        unsafe { cu!(Compile, cuModuleLoadData(&mut raw, cubin.as_ptr().cast())) }?;
        Ok(Self { device, raw })
    }

    /// Loads a kernel now, even if the driver loads lazily, and lets it have that much dynamic shared memory.
    pub fn function(&self, name: &str, shared_bytes: u32) -> Result<Function> {
        let _bound = self.device.bind_relaxed()?;
        let name = CString::new(name).map_err(|error| Error::Compile(error.to_string()))?;
        let mut raw = null_mut();
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is alive.
        unsafe {
            cu!(Compile, cuModuleGetFunction(&mut raw, self.raw, name.as_ptr()))?;
            if shared_bytes > 0 {
                cu!(Other, cuFuncSetAttribute(raw, limit, shared_bytes as i32))?;
            }
        }
        Ok(Function(raw))
    }

    /// Has one of this module's functions run with as much of the L1 cache as shared memory as there can be.
    pub fn prefer_shared_memory(&self, function: Function) -> Result<()> {
        let _bound = self.device.bind_relaxed()?;
        let share = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        // SAFETY: the module is alive.
        unsafe { cu!(Other, cuFuncSetAttribute(function.0, share, 100)) }
    }

    /// The grid of a launch of one of this module's functions: no more blocks than the card holds at once.
    pub fn grid(&self, function: Function, launch: &Launch) -> Result<u32> {
        let _bound = self.device.bind_relaxed()?;
        let cluster = launch.cluster.max(1);
        let mut fit = 0;
        // SAFETY: the module is alive, and the configuration has no attributes.
        let resident = unsafe {
            if cluster > 1 {
                let blocks = self.device.multiprocessors * cluster;
                let config = configuration(blocks, launch.threads, launch.shared_bytes, null_mut());
                cu!(Other, cuOccupancyMaxActiveClusters(&mut fit, function.0, &config))?;
                fit as u32 * cluster
            } else {
                let (threads, shared) = (launch.threads as i32, launch.shared_bytes as usize);
                cu!(Other, cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut fit, function.0, threads, shared))?;
                fit as u32 * self.device.multiprocessors
            }
        };
        if resident == 0 {
            return Err(Error::Unsupported(format!(
                "kernel {} ({}) does not fit on {} with {} threads and {} bytes of shared memory",
                launch.entry, launch.detail, self.device.name, launch.threads, launch.shared_bytes
            )));
        }
        Ok((launch.max_blocks.min(resident) / cluster).max(1) * cluster)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: executors hold their modules until their work is done.
        self.device.release(|| unsafe { cu!(Allocate, cuModuleUnload(self.raw)) });
    }
}

fn configuration(blocks: u32, threads: u32, shared_bytes: u32, stream: sys::CUstream) -> sys::CUlaunchConfig {
    sys::CUlaunchConfig {
        gridDimX: blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: shared_bytes,
        hStream: stream,
        attrs: null_mut(),
        numAttrs: 0,
    }
}

/// A kernel parameter as little-endian words. The driver copies as many bytes as the kernel declares.
pub type Parameter = Box<[u64]>;

/// A launch that is ready for the driver, so that making it costs nothing more.
pub struct Kernel {
    function: Function,
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    parameters: Vec<Vec<u64>>,
    /// To each parameter's words, which never move.
    pointers: Vec<*mut c_void>,
    /// Of the range around its launch, or around the making of its node in a graph.
    pub label: Label,
}

// SAFETY: the pointers lead into the kernel's own parameters.
unsafe impl Send for Kernel {}

impl Kernel {
    pub fn new(function: Function, blocks: u32, threads: u32, shared_bytes: u32, parameters: Vec<Parameter>) -> Self {
        let mut parameters: Vec<Vec<u64>> = parameters.into_iter().map(Vec::from).collect();
        let pointers = parameters.iter_mut().map(|words| words.as_mut_ptr().cast()).collect();
        Self { function, blocks, threads, shared_bytes, parameters, pointers, label: Label::default() }
    }

    /// Overwrites the start of a parameter, and says whether that changed it.
    pub fn set(&mut self, parameter: usize, words: &[u64]) -> bool {
        let old = &mut self.parameters[parameter][..words.len()];
        let changed = old != words;
        old.copy_from_slice(words);
        changed
    }

    pub(super) fn node(&self) -> sys::CUDA_KERNEL_NODE_PARAMS {
        sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.function.0,
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            kernelParams: self.pointers.as_ptr().cast_mut(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        }
    }

    /// With `dependent`, the kernel may start before its predecessor ends.
    ///
    /// # Safety
    /// The device must be bound, and the parameters must be right for the kernel until it is done.
    pub unsafe fn launch(&self, stream: &Stream, dependent: bool) -> Result<()> {
        let _range = self.label.begin();
        let mut config = configuration(self.blocks, self.threads, self.shared_bytes, stream.raw);
        // SAFETY: zero is valid for this C struct; the rest is the caller's promise.
        unsafe {
            let mut attribute: sys::CUlaunchAttribute = zeroed();
            if dependent {
                attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
                attribute.value.programmaticStreamSerializationAllowed = 1;
                (config.attrs, config.numAttrs) = (&raw mut attribute, 1);
            }
            cu!(Launch, cuLaunchKernelEx(&config, self.function.0, self.pointers.as_ptr().cast_mut(), null_mut()))
        }
    }
}

/// The descriptor of `map`, whose memory starts at `base`. The device must be bound.
pub fn encode_tensor_map(map: &TensorMap, base: u64) -> Result<Parameter> {
    use sys::{CUtensorMapDataType::*, CUtensorMapSwizzle::*};
    #[repr(align(128))]
    struct Aligned([u64; 16]);

    let rank = map.extents.len();
    let invalid = |why: &dyn std::fmt::Display| {
        let TensorMap { extents, byte_strides, tile, byte_offset, .. } = map;
        Error::Driver(format!(
            "tensor map {extents:?}, strides {byte_strides:?}, tile {tile:?}, at {byte_offset}: {why}"
        ))
    };
    if !(1..=5).contains(&rank) || map.tile.len() != rank || map.byte_strides.len() != rank - 1 {
        return Err(invalid(&"the ranks disagree"));
    }
    let dtype = match map.element_bytes {
        1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT32,
    };
    let swizzle = match map.swizzle_bytes {
        32 => CU_TENSOR_MAP_SWIZZLE_32B,
        64 => CU_TENSOR_MAP_SWIZZLE_64B,
        128 => CU_TENSOR_MAP_SWIZZLE_128B,
        _ => CU_TENSOR_MAP_SWIZZLE_NONE,
    };
    let mut strides = [0; 5];
    strides[..rank - 1].copy_from_slice(&map.byte_strides);
    let mut encoded = Aligned([0; 16]);
    // SAFETY: each array has at least the length that the rank asks for.
    unsafe {
        cu!(
            Other,
            cuTensorMapEncodeTiled(
                encoded.0.as_mut_ptr().cast(),
                dtype,
                rank as u32,
                base.wrapping_add_signed(map.byte_offset) as *mut c_void,
                map.extents.as_ptr(),
                strides.as_ptr(),
                map.tile.as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    }
    .map_err(|error| invalid(&error))?;
    Ok(encoded.0.into())
}
