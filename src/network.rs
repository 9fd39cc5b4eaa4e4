//! The rules for where the host may connect on a model's behalf, and through which proxy.

mod address;
mod hosts;
mod rules;
mod upstream;

pub(crate) use self::address::{fake_hint, is_public};
pub(crate) use self::hosts::{Destination, Pattern, parse_host};
pub(crate) use self::rules::{
    ALLOW, ENFORCE, KEYS, Narrowing, PRIVATE_HOSTS, PrivateHosts, Rules, SECRETS,
};
pub(crate) use self::upstream::{Upstream, Upstreams};
