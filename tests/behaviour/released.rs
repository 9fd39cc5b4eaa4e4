//! What was released stays. The lists of flags and of config keys are checked beside their code.

mod rust;
mod stores;
mod tools;

use errand_fixtures::Suite;

pub fn add(suite: &mut Suite) {
    rust::add(suite);
    stores::add(suite);
    tools::add(suite);
}
