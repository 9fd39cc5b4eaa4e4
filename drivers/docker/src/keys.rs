//! The settings that only this driver reads.

errand_core::define_keys! { KEYS:
    IMAGE = "terminal.docker_image", Text, "nikolaik/python-nodejs:python3.11-nodejs20",
        "The container's image, pulled if the engine lacks it. It needs `/bin/sh`.";
    COMPOSE_SERVICE = "terminal.docker_compose_service", Text, "",
        "The service that is the default target. By default it is the one with `x-default: true`, or the one named `default` or `main`, or else the first by name.";
    COMPOSE_DIRECTORY = "terminal.docker_compose_directory", Path, "",
        "Where the relative paths in the Compose files start; by default, the directory of the first.";
    COMPOSE_ENV = "terminal.docker_compose_env", Map, "",
        "Variables for `${NAME}` in the Compose files, besides errand's own environment.";
    PLATFORM = "terminal.docker_platform", Text, "",
        "The image's platform, such as `linux/amd64`; by default `$DOCKER_DEFAULT_PLATFORM`, or the engine's own.";
    VOLUMES = "terminal.docker_volumes", List, "",
        "More mounts, each written as for `docker run -v`: `~/data:/data:ro`.";
    MOUNT_CWD = "terminal.docker_mount_cwd_to_workspace", Flag, "false",
        "Whether to mount errand's launch directory at `/workspace`, and start sessions there.";
    HOST_USER = "terminal.docker_run_as_host_user", Flag, "false",
        "Whether commands run with your user and group ids, so that you own what they write to mounts.";
    ENV = "terminal.docker_env", Map, "",
        "Variables to set in the container. `docker inspect` shows them, so forward secrets instead.";
    FORWARD_ENV = "terminal.docker_forward_env", List, "",
        "The names of variables to copy from errand's environment or `.env` file to a session's commands.";
    NETWORK = "terminal.docker_network", Flag, "true", "Whether the container has a network.";
    READ_ONLY_ROOT = "terminal.docker_read_only_root", Flag, "true",
        "Whether the image's files are read-only. Turn it off to use `apt` and the like.";
    PIDS = "terminal.docker_pids_limit", Integer, "2048",
        "The most processes and threads in the container; 0 for no limit.";
    SHM_SIZE = "terminal.docker_shm_size", Text, "",
        "The size of `/dev/shm`, such as `1g`; by default, or with 0, the engine's. `--shm-size` comes first.";
    EXTRA_ARGS = "terminal.docker_extra_args", List, "",
        "Flags of `docker run`, a word to an item: `--gpus`, `--network`, `--add-host`, `--device`, `--shm-size`, `--cap-add`, `-p`, `-v`, `-e`, `--user` and `--runtime`.";
    REUSE = "terminal.docker_persist_across_processes", Flag, "true",
        "Whether sessions share a container that outlives them. If not, each has its own, over the same volumes.";
    REAPER = "terminal.docker_orphan_reaper", Flag, "true",
        "Whether making a container removes the sandbox's stopped ones that hold no files.";
}
