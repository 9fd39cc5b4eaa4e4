//! Where errand's own machine may connect for a model, and through which proxy.

mod address;
mod rules;
mod upstream;

pub(crate) use self::address::is_public;
pub(crate) use self::rules::{Destination, ENFORCE, KEYS, Pattern, PrivateHosts, Rules, SECRETS};
pub(crate) use self::upstream::{Upstream, Upstreams};
