//! The service's flags.

#[derive(clap::Args, Clone)]
#[group(id = "service")]
pub struct Options {
    /// Where to listen, such as 127.0.0.1:8700. Clients need the key in $ERRAND_API_KEY
    #[arg(long, value_name = "ADDRESS")]
    pub http: Option<String>,
    /// The name by which clients reach this server. A sandbox's ports are at PORT-ID.DOMAIN
    #[arg(long, value_name = "DOMAIN")]
    pub domain: Option<String>,
    /// Another name that requests may have in their Host header
    #[arg(long, value_name = "NAME")]
    pub allow_host: Vec<String>,
    /// The most sandboxes at once, paused ones included
    #[arg(long, value_name = "COUNT", default_value_t = 200)]
    pub max_sandboxes: usize,
    /// The seconds after which every sandbox is removed, whatever its client asks
    #[arg(long, value_name = "SECONDS", default_value_t = 86_400, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_lifetime: u32,
    /// The most megabytes of one upload
    #[arg(long, value_name = "MB", default_value_t = 1024)]
    pub max_upload: u32,
    /// The most connections at once
    #[arg(long, value_name = "COUNT", default_value_t = 2048)]
    pub max_connections: u32,
    /// Let anyone who knows a sandbox's id reach its ports, unless its client forbids that
    #[arg(long)]
    pub public_ports: bool,
    /// Serve a backend that is no sandbox, or one that has files of this machine
    #[arg(long)]
    pub share_host: bool,
}
