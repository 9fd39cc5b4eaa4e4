//! The driver's settings.

use errand_core::Key;
use errand_core::KeyKind::{Flag, List, Path, Text};

pub const IMAGE: Key = Key::new(
    "terminal.singularity_image",
    Text,
    "docker://nikolaik/python-nodejs:python3.11-nodejs20",
    "A SIF file, a directory, or a reference such as `docker://python:3.12`, which is built once.",
);

pub const BINARY: Key = Key::new(
    "terminal.singularity_binary",
    Path,
    "",
    "The program to run; by default `apptainer`, or else `singularity`, on the `PATH`.",
);

pub const BINDS: Key = Key::new(
    "terminal.singularity_binds",
    List,
    "",
    "Host paths to show in the container, each as `SOURCE`, `SOURCE:TARGET` or `SOURCE:TARGET:ro`.",
);

pub const GPU: Key = Key::new(
    "terminal.singularity_gpu",
    Flag,
    "false",
    "Whether the container gets the host's NVIDIA GPUs (`--nv`) and `CUDA_VISIBLE_DEVICES`.",
);

pub const EXTRA_ARGS: Key = Key::new(
    "terminal.singularity_extra_args",
    List,
    "",
    "More options for `apptainer exec`, one word to an item, such as `--rocm` or `--fakeroot`.",
);

pub const SCRATCH_DIR: Key = Key::new(
    "terminal.scratch_dir",
    Path,
    "",
    "Where Singularity's built images and overlays live; by default `singularity` in `sandbox_dir`.",
);

pub const KEYS: &[&Key] = &[&IMAGE, &BINARY, &BINDS, &GPU, &EXTRA_ARGS, &SCRATCH_DIR];
