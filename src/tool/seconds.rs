//! The type of a `timeout` argument.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Copy, Deserialize, JsonSchema)]
pub(crate) struct Seconds(#[schemars(range(min = 0))] f64);

impl Seconds {
    /// `None` for 0, which asks for the default.
    pub(crate) fn duration(self) -> Option<Duration> {
        let duration = Duration::try_from_secs_f64(self.0).unwrap_or(Duration::MAX);
        (self.0 > 0.0).then(|| duration.max(Duration::from_millis(1)))
    }
}
