//! Products that apply an activation to their sums, or its slopes, before they write them.
//!
//! Tensor cores do so themselves, which spares a pass over the widest values of an MLP in each direction.

use super::tensor_cores::is_aligned;
use super::{Method, Product};
use crate::launch::{Buffer, launch};
use crate::matrices::Matrices;
use crate::ops::activation::{Activate, Function, Multiply};

/// What a kernel makes of its sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Finish {
    Nothing,
    /// It writes this function's values, and beside them its slopes.
    Activate(Function),
    /// It multiplies them by such slopes.
    TimesSlopes,
}

impl Finish {
    pub(super) fn function(self) -> Option<Function> {
        if let Self::Activate(function) = self { Some(function) } else { None }
    }
}

impl Product<'_> {
    /// Writes `function` of the product to dense matrices, and returns its slopes there.
    pub(crate) fn write_activated(self, out: &mut Matrices, function: Function) -> Buffer {
        let len = out.grid.len();
        let mut slopes = Buffer::scratch_of(len, out.buffer.dtype(), &out.buffer.device());
        if !self.write_finished(out, Finish::Activate(function), &mut slopes) {
            self.write(out.target());
            launch(Activate { function, len }, [&mut out.buffer, &mut slopes], []);
        }
        slopes
    }

    /// Writes the product times `slopes`, which have the type and the places of dense `out`.
    pub(crate) fn write_times(self, out: &mut Matrices, mut slopes: Buffer) {
        if !self.write_finished(out, Finish::TimesSlopes, &mut slopes) {
            self.write(out.target());
            launch(Multiply { len: out.grid.len() }, [&mut out.buffer], [&slopes]);
        }
    }

    /// False if no kernel can do it in one launch.
    fn write_finished(self, out: &mut Matrices, finish: Finish, slopes: &mut Buffer) -> bool {
        let fits = is_aligned(out.grid)
            && self.groups.is_none()
            && out.buffer.dtype() == self.left.matrices.buffer.dtype();
        let method = if fits { self.method(&out.target(), finish) } else { Method::Plain };
        if method != Method::Plain {
            self.with_aligned_factors(|product| {
                product.launch_finishing(out.target(), method, finish, slopes)
            });
        }
        method != Method::Plain
    }
}
