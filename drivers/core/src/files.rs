//! The requests and replies of file operations.
