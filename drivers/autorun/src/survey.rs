//! Tells which paths of a project are protected, for a caller that writes the project itself.

use std::path::{Path, PathBuf};

use crate::events::Events;
use crate::inspector::{Inspector, Mode};
use crate::known::ProjectState;
use crate::plan::{add_files, beginning, named_by_the_user};
use crate::project::Project;

/// What one reading of a project found.
pub struct Survey(ProjectState);

impl Survey {
    /// Reads the project. This blocks, and changes nothing.
    pub fn of(project: &Project) -> Self {
        let known = beginning(project, PathBuf::new(), named_by_the_user(project));
        let mut inspector = Inspector::new(known, Events::default(), Mode::Survey);
        add_files(&mut inspector, project);
        inspector.walk();
        Self(inspector.known)
    }

    /// Whether a program on the host would act by itself on a file, or a link, at this path.
    pub fn protects(&self, path: &Path, is_link: bool) -> bool {
        self.0.kind(path, is_link).is_some()
    }
}
