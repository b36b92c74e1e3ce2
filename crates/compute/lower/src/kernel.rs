//! The fused steps, and the rule on which of their views may overlap.

use check::View;

use crate::{Attention, Output, Projection, Rows};

/// A fused step. Its views fit each other in type and shape, and it [is sound](Self::is_sound).
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a plan has a few hundred steps")]
pub enum Kernel {
    Projection(Projection),
    Rows(Rows),
    Attention(Attention),
}

impl Kernel {
    /// Whether threads can share the step so that none reads or writes bytes that another writes.
    ///
    /// Only an elementwise operand may be the result itself: one thread reads and writes it.
    pub(crate) fn is_sound(&self) -> bool {
        match self {
            // The input and the experts' numbers have been read in full before anything is written.
            Self::Projection(Projection { products, .. }) => {
                products.iter().enumerate().all(|(writer, product)| {
                    let result = &product.result;
                    products.iter().enumerate().all(|(reader, other)| {
                        let weights = [Some(&other.weights), other.gate.as_ref()];
                        is_disjoint(result, weights.into_iter().flatten())
                            && if reader == writer {
                                is_disjoint_or_same(result, &other.addend)
                            } else {
                                is_disjoint(result, other.addend.iter().chain([&other.result]))
                            }
                    })
                })
            }
            Self::Rows(Rows { pipeline, output }) => match output {
                Output::Tensor(result) => {
                    is_disjoint_or_same(result, pipeline.elementwise())
                        && is_disjoint(result, pipeline.tables())
                }
                Output::Cache { table, cells } => {
                    let read = pipeline.elementwise().chain(pipeline.tables());
                    is_disjoint(table, read.chain([cells]))
                }
            },
            Self::Attention(it) => {
                let optional = [&it.mask, &it.sinks, &it.cells].into_iter().flatten();
                is_disjoint(
                    &it.result,
                    optional.chain([&it.queries, &it.keys, &it.values]),
                )
            }
        }
    }
}

fn is_disjoint<'a>(written: &View, read: impl IntoIterator<Item = &'a View>) -> bool {
    read.into_iter().all(|view| !view.overlaps(written))
}

fn is_disjoint_or_same<'a>(written: &View, read: impl IntoIterator<Item = &'a View>) -> bool {
    is_disjoint(
        written,
        read.into_iter().filter(|it| !it.coincides(written)),
    )
}
