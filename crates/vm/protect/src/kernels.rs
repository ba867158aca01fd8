//! `louver check --kernel`: says whether an installed host kernel will boot with Louver's KVM modules.
//!
//! An operator asks before rebooting, since with the stock modules every VM would be unprotected. The answer comes from
//! the distribution, the release, and what `modinfo` says of that kernel's `kvm_intel`.

use std::fs;
use std::path::Path;
use std::process::Command;

use louver_ioctl::abi;
use serde::Serialize;

const SERIES: [&str; 3] = ["6.12", "7.2", "7.3"];
const SECURE_BOOT: &str =
    "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c";

/// Why the packages have no modules for a kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error(
        "{0} hosts are unsupported by the packages, which use Debian's own KVM; use Debian, or build the modules from this kernel's source (docs/vm/porting.md)"
    )]
    Distribution(String),
    #[error(
        "Linux {0} is unsupported; install Debian's Linux 6.12, 7.2 or 7.3, such as Debian 12's linux-image-6.12-amd64"
    )]
    Series(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum Problem {
    #[error(transparent)]
    Misfit(#[from] Misfit),
    #[error("it is not installed; `ls /lib/modules` lists the kernels that are")]
    Missing,
    #[error("modinfo cannot be run; install kmod")]
    NoModinfo,
    #[error(
        "it has only its stock KVM, so its VMs would be unprotected; `/usr/lib/louver/sync-modules` says why, or see docs/install.md"
    )]
    Stock,
    #[error(
        "its modules speak version {0} of Louver's interface, and this louver {ours}; install both from one release",
        ours = abi::API_VERSION
    )]
    Version(String),
    #[error(
        "Secure Boot is on and its Louver modules are unsigned, so it would fall back on its stock KVM; sign them (docs/install.md)"
    )]
    Unsigned,
}

#[derive(Debug, Serialize)]
pub struct KernelCheck {
    pub kernel: String,
    pub supported: bool,
    pub problem: Option<String>,
}

pub fn running() -> String {
    let names = rustix::system::uname();
    names.release().to_string_lossy().into_owned()
}

fn misfit_on(os_release: &str, release: &str) -> Option<Misfit> {
    let value = |key: &str| {
        let line = os_release.lines().find_map(|line| line.strip_prefix(key));
        line.map(|value| value.trim_matches('"'))
    };
    // Proxmox calls itself Debian, but has its own kernel.
    if release.ends_with("-pve") {
        Some(Misfit::Distribution("Proxmox".to_owned()))
    } else if let Some(id) = value("ID=").filter(|id| *id != "debian") {
        Some(Misfit::Distribution(
            value("NAME=").unwrap_or(id).to_owned(),
        ))
    } else {
        let series = Vec::from_iter(release.split(['.', '+', '-']).take(2)).join(".");
        (!SERIES.contains(&series.as_str())).then(|| Misfit::Series(release.to_owned()))
    }
}

pub(crate) fn misfit(release: &str) -> Option<Misfit> {
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    misfit_on(&os_release, release)
}

/// A field of the kvm_intel that modprobe would load under that kernel.
fn module_field(release: &str, field: &str) -> Result<String, Problem> {
    let output = Command::new("modinfo")
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .args(["-k", release, "-F", field, "kvm_intel"])
        .output()
        .map_err(|_| Problem::NoModinfo)?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn will_boot_with_ours(release: &str) -> Result<(), Problem> {
    // Modules that were built by hand count, whatever the kernel.
    let lack = |otherwise| misfit(release).map_or(otherwise, Problem::Misfit);
    if !Path::new(&format!("/lib/modules/{release}/kernel")).exists() {
        return Err(lack(Problem::Missing));
    }
    match module_field(release, "louver")? {
        version if version.is_empty() => return Err(lack(Problem::Stock)),
        version if version != abi::API_VERSION.to_string() => {
            return Err(Problem::Version(version));
        }
        _ => {}
    }
    let secure_boot = fs::read(SECURE_BOOT).is_ok_and(|variable| variable.last() == Some(&1));
    if secure_boot && module_field(release, "signer")?.is_empty() {
        return Err(Problem::Unsigned);
    }
    Ok(())
}

pub fn check(release: &str) -> KernelCheck {
    let problem = will_boot_with_ours(release).err();
    KernelCheck {
        kernel: release.to_owned(),
        supported: problem.is_none(),
        problem: problem.map(|problem| problem.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_the_hosts_that_it_does_not_support() {
        let debian =
            "PRETTY_NAME=\"Debian\"\nNAME=\"Debian GNU/Linux\"\nVERSION_ID=\"12\"\nID=debian\n";
        let ubuntu = "NAME=\"Ubuntu\"\nID=ubuntu\nID_LIKE=debian\n";
        let rhel = "NAME=\"Red Hat Enterprise Linux\"\nID=\"rhel\"\n";
        let named = |name: &str| Some(Misfit::Distribution(name.into()));

        assert_eq!(misfit_on(debian, "6.12.57+deb12-amd64"), None);
        assert_eq!(misfit_on(debian, "7.3.8+deb13-amd64"), None);
        assert_eq!(misfit_on(debian, "6.8.12-4-pve"), named("Proxmox"));
        assert_eq!(misfit_on(ubuntu, "6.8.0-45-generic"), named("Ubuntu"));
        assert_eq!(
            misfit_on(rhel, "6.12.0-55.el10_0.x86_64"),
            named("Red Hat Enterprise Linux")
        );
        assert_eq!(
            misfit_on(debian, "6.1.0-40-amd64"),
            Some(Misfit::Series("6.1.0-40-amd64".into()))
        );
    }
}
