//! A code that follows from one other code alone is looked up, if computing it takes long. A quantised SiLU is a
//! sigmoid and two roundings, and has only 256 results.

use std::collections::HashMap;

use unstall_ir::{DType, Dim, Expr, Graph, Kind, Tensor, Unary};

use super::Quantiser;
use crate::analysis::map_exprs;

/// In instructions. A look-up takes about four, and a load that may miss the first cache.
const LEAST_COST: usize = 14;
/// A table is evaluated as a tree, of at most so many parts.
const MOST_PARTS: usize = 512;

/// An expression whose only variable is one code.
#[derive(Clone, Copy)]
struct Function<'x> {
    /// None for a constant.
    code: Option<&'x Expr>,
    parts: usize,
}

pub fn look_up_codes(graph: &mut Graph) {
    let mut nodes = std::mem::take(&mut graph.nodes);
    // The stores of a node share parts, which must stay equal.
    let mut known: HashMap<Expr, Expr> = HashMap::new();
    for node in nodes.iter_mut().filter(|node| node.exprs().any(|expr| expr.any(|part| Quantiser::of(part).is_some())))
    {
        map_exprs(node, |expr| {
            let mut expr = expr.clone();
            while let Some((long, code)) = outermost(&expr) {
                let short = known.entry(long.clone()).or_insert_with(|| looked_up(graph, &long, &code));
                expr = expr.replace(|part| if part == long { short.clone() } else { part });
            }
            expr
        });
    }
    graph.nodes = nodes;
}

fn is_byte(expr: &Expr) -> bool {
    matches!(expr.dtype(), DType::U8 | DType::I8)
}

/// A quantiser that is worth a table, and the code that it follows from.
fn outermost(expr: &Expr) -> Option<(Expr, Expr)> {
    let (mut functions, mut found) = (HashMap::<&Expr, Function>::new(), None);
    expr.visit(&mut |part| {
        let join = |so_far: Function<'_>, child: &Expr| -> Option<usize> {
            let own = functions.get(child)?;
            (own.code.is_none() || own.code == so_far.code).then_some(so_far.parts + own.parts)
        };
        let children = part.kind().children();
        let code = children.iter().find_map(|child| functions.get(child)?.code);
        let parts = children.iter().try_fold(1, |parts, child| join(Function { code, parts }, child));
        let is_pure = matches!(
            part.kind(),
            Kind::Const(_) | Kind::Unary(..) | Kind::Binary(..) | Kind::Select(..) | Kind::Cast(_)
        );
        match parts.filter(|&parts| is_pure && parts <= MOST_PARTS) {
            Some(parts) => {
                functions.insert(part, Function { code, parts });
                if let Some(code) = code.filter(|code| gives_integers(part) && cost(part, code) >= LEAST_COST) {
                    found = Some((part.clone(), code.clone()));
                }
            }
            None if is_byte(part) => _ = functions.insert(part, Function { code: Some(part), parts: 1 }),
            None => {}
        }
    });
    found
}

fn gives_integers(expr: &Expr) -> bool {
    Quantiser::of(expr).is_some_and(|own| own.dtype.is_integer())
}

/// `expr` over an axis that counts through the codes.
fn over_codes(expr: &Expr, code: &Expr) -> Expr {
    let least = code.dtype().code_range().0 as i64;
    let each = Expr::size(Dim::axis(0, &256.into()) + least).cast(code.dtype());
    expr.replace(|part| if part == *code { each.clone() } else { part })
}

fn cost(expr: &Expr, code: &Expr) -> usize {
    let mut cost = 0;
    over_codes(expr, code).visit(&mut |part| {
        cost += match part.kind() {
            Kind::Unary(Unary::Abs | Unary::Neg | Unary::Round, _) | Kind::Const(_) | Kind::Size(_) => 0,
            Kind::Unary(..) => 4,
            _ => 1,
        }
    });
    cost
}

fn looked_up(graph: &mut Graph, expr: &Expr, code: &Expr) -> Expr {
    let each = over_codes(expr, code);
    // The entries are in the order of the codes' bits.
    let least = code.dtype().code_range().0 as i64;
    let entry = |bits: usize| each.eval(&[], &[(bits as i64 - least) % 256]).expect("it depends on the code alone");
    let table = graph.constant(Tensor::from_fn(expr.dtype(), vec![256], entry));
    Expr::load(table, expr.dtype(), 0.into(), Some(code.cast(DType::U8).cast(DType::I64)))
}
