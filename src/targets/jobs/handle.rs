//! The handles through which a job is sent input and killed.

mod lasting;
mod own;
pub(super) mod program;

use std::sync::Arc;

pub(super) use self::lasting::{JobVisibility, Lasting};
pub(super) use self::own::Own;

pub(super) enum Handle {
    Own(Arc<Own>),
    Lasting(Arc<Lasting>),
}
