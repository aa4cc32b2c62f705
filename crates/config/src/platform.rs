//! Facts about the machine and the process that no setting changes.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use nix::sys::{sysinfo::sysinfo, utsname::uname};
use nix::unistd::{User, geteuid, getgid, getpid, getppid, getuid};

use crate::syntax::leading_integer;

type Knobs = Vec<(&'static str, String)>;

pub(crate) struct HostPlatform {
    /// Known before the first file is read. A file may replace them.
    pub(crate) system: Knobs,
    /// Set after the last file is read.
    pub(crate) process: Knobs,
    pub(crate) cores: usize,
    pub(crate) threads: usize,
    pub(crate) is_root: bool,
    pub(crate) condor_home: Option<PathBuf>,
    pub(crate) user_home: Option<PathBuf>,
}

impl HostPlatform {
    pub(crate) fn detect() -> Self {
        let condor_home = User::from_name("condor").ok().flatten().map(|condor| condor.dir);
        let tilde = condor_home.as_ref().map(|home| ("TILDE", home.display().to_string()));
        let user = User::from_uid(geteuid()).ok().flatten();
        let is_root = getuid().is_root() || geteuid().is_root();
        let (cores, threads) = count_cpus(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default());

        let mut system = vec![
            ("CondorIsAdmin", is_root.to_string()),
            ("DETECTED_PHYSICAL_CPUS", cores.to_string()),
            // Despite its name, this counts hyperthreads.
            ("DETECTED_CORES", threads.to_string()),
        ];
        system.extend(sysinfo().map(|info| ("DETECTED_MEMORY", (info.ram_total() >> 20).to_string())));
        system.extend(kernel().into_iter().chain(distribution(&release_name())).chain(tilde.clone()));

        let mut process = vec![
            ("PID", getpid().to_string()),
            ("PPID", getppid().to_string()),
            ("REAL_UID", getuid().to_string()),
            ("REAL_GID", getgid().to_string()),
        ];
        process.extend(user.as_ref().map(|user| ("USERNAME", user.name.clone())).into_iter().chain(tilde));

        Self { system, process, cores, threads, is_root, condor_home, user_home: user.map(|user| user.dir) }
    }
}

/// Physical cores and hardware threads of the whole machine, whatever this process is confined to.
fn count_cpus(cpuinfo: &str) -> (usize, usize) {
    fn field<'a>(processor: &'a str, name: &str) -> Option<&'a str> {
        processor.lines().find_map(|line| line.strip_prefix(name)?.trim_start().strip_prefix(':'))
    }
    let processors: Vec<_> = cpuinfo.split("\n\n").filter(|block| field(block, "processor").is_some()).collect();
    let cores: HashSet<_> =
        processors.iter().filter_map(|p| field(p, "physical id").zip(field(p, "core id"))).collect();
    let threads = processors.len().max(1);
    (if cores.is_empty() { threads } else { cores.len() }, threads)
}

fn kernel() -> Knobs {
    let Ok(kernel) = uname() else { return Vec::new() };
    let [system, node, release, version, machine] =
        [kernel.sysname(), kernel.nodename(), kernel.release(), kernel.version(), kernel.machine()]
            .map(|text| text.to_string_lossy().into_owned());
    let architecture = match machine.as_str() {
        "x86_64" => "X86_64",
        "i386" | "i486" | "i586" | "i686" => "INTEL",
        "ppc64" => "PPC64",
        other => other,
    };
    vec![
        ("ARCH", architecture.to_owned()),
        ("OPSYS", system.to_ascii_uppercase()),
        ("OPSYSLEGACY", system.to_ascii_uppercase()),
        ("UNAME_ARCH", machine.clone()),
        ("UNAME_OPSYS", system.clone()),
        ("UTSNAME_SYSNAME", system),
        ("UTSNAME_NODENAME", node),
        ("UTSNAME_RELEASE", release),
        ("UTSNAME_VERSION", version),
        ("UTSNAME_MACHINE", machine),
    ]
}

/// Such as `AlmaLinux release 9.4 (Seafoam Ocelot)`. Jobs match on the result, so the sources are stock's.
fn release_name() -> String {
    let banner = |path| {
        let text = fs::read_to_string(path).ok()?;
        let line = text.lines().next()?.replace("\\n", "").replace("\\l", "");
        short_name(&line).map(|_| line.trim().to_owned())
    };
    let pretty_name = || {
        let text = fs::read_to_string("/etc/os-release").ok()?;
        Some(text.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="))?.trim_matches('"').to_owned())
    };
    let banners = ["/etc/issue", "/etc/redhat-release", "/etc/system-release", "/etc/issue.net"];
    banners.into_iter().find_map(banner).or_else(pretty_name).unwrap_or_else(|| "Unknown".to_owned())
}

fn distribution(release: &str) -> Knobs {
    let name = short_name(release).unwrap_or("LINUX");
    let version = release.trim_start_matches(|c: char| !c.is_ascii_digit());
    let major = leading_integer(version).unwrap_or(0);
    let after_major = version.trim_start_matches(|c: char| c.is_ascii_digit());
    let minor = after_major.strip_prefix('.').and_then(leading_integer).filter(|minor| (0..100).contains(minor));

    let mut knobs = vec![
        ("OPSYSLONGNAME", release.to_owned()),
        ("OPSYSNAME", name.to_owned()),
        ("OPSYSSHORTNAME", name.to_owned()),
        ("OPSYSANDVER", format!("{name}{major}")),
    ];
    if major > 0 {
        knobs.push(("OPSYSMAJORVER", major.to_string()));
        knobs.push(("OPSYSVER", format!("{major}{:02}", minor.unwrap_or(0))));
    }
    knobs
}

fn short_name(release: &str) -> Option<&'static str> {
    let squeezed = release.replace(' ', "").to_ascii_lowercase();
    let names =
        ["RedHat", "Fedora", "Ubuntu", "Debian", "CentOS", "Rocky", "AlmaLinux", "AmazonLinux", "openSUSE", "SUSE"];
    let named = names.into_iter().find(|name| squeezed.contains(&name.to_ascii_lowercase()));
    named.or_else(|| squeezed.contains("scientific").then_some("SL"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_gives_the_names_that_jobs_match_on() {
        for (release, and_version, version) in [
            ("AlmaLinux release 9.4 (Seafoam Ocelot)", "AlmaLinux9", "904"),
            ("Red Hat Enterprise Linux release 8.10 (Ootpa)", "RedHat8", "810"),
            ("Ubuntu 22.04.4 LTS", "Ubuntu22", "2204"),
            ("Debian GNU/Linux 12", "Debian12", "1200"),
        ] {
            let knobs = distribution(release);
            assert!(knobs.contains(&("OPSYSANDVER", and_version.to_owned())), "{knobs:?}");
            assert!(knobs.contains(&("OPSYSVER", version.to_owned())), "{knobs:?}");
        }
    }

    #[test]
    fn hyperthreads_share_a_core() {
        let thread = |id| format!("processor\t: {id}\nphysical id\t: 0\ncore id\t\t: {}\n\n", id / 2);
        assert_eq!(count_cpus(&(0..4).map(thread).collect::<String>()), (2, 4));
        assert_eq!(count_cpus("processor\t: 0\n\nprocessor\t: 1\n\n"), (2, 2));
    }
}
