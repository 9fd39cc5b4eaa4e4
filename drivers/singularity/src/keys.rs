//! The driver's settings.

errand_core::define_keys! { KEYS:
    IMAGE = "terminal.singularity_image", Text, "docker://nikolaik/python-nodejs:python3.11-nodejs20",
        "A SIF file, a directory, or a reference such as `docker://python:3.12`, which is built once.";
    BINARY = "terminal.singularity_binary", Path, "",
        "The program to run; by default `apptainer`, or else `singularity`, on the `PATH`.";
    BINDS = "terminal.singularity_binds", List, "",
        "Host paths to show in the container, each as `SOURCE`, `SOURCE:TARGET` or `SOURCE:TARGET:ro`.";
    GPU = "terminal.singularity_gpu", Flag, "false",
        "Whether the container gets the host's NVIDIA GPUs (`--nv`) and `CUDA_VISIBLE_DEVICES`.";
    EXTRA_ARGS = "terminal.singularity_extra_args", List, "",
        "More options for `apptainer exec`, one word to an item, such as `--rocm` or `--fakeroot`.";
    SCRATCH_DIR = "terminal.scratch_dir", Path, "",
        "Where Singularity's built images and overlays live; by default `singularity` in `sandbox_dir`.";
}
