use std::env;
use std::path::PathBuf;

/// Where manynode keeps what it can make again, such as compiled kernels and tokens.
pub fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let of_user = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("MANYNODE_CACHE").or_else(|| Some(of_user()?.join("manynode")))
}
