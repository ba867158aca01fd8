//! What `louver check` says of ghosts: whether the host has vsock, and whether it can divide its cache.

use std::path::Path;

use serde::Serialize;

#[derive(Serialize)]
pub struct Check {
    pub vsock_problem: Option<String>,
    pub cache_problem: Option<String>,
}

pub fn check() -> Check {
    let has_vsock = Path::new("/dev/vhost-vsock").exists();
    Check {
        vsock_problem: (!has_vsock)
            .then(|| "there is no /dev/vhost-vsock; load vhost_vsock".into()),
        cache_problem: crate::cache::lack("/sys/fs/resctrl".as_ref()),
    }
}
