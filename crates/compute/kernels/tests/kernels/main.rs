//! Each kernel against its scalar reference, bit for bit, on every instruction set of this CPU.
//!
//! Cases come from fixed seeds. They have odd sizes, and some hold infinities, NaN and denormals.

mod attention;
#[expect(dead_code, reason = "the checker's tests use the rest")]
#[path = "../../../check/tests/graphs/builder.rs"]
mod builder;
mod case;
mod products;
mod reference;
mod rows;
mod values;
