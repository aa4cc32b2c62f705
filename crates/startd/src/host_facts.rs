//! The attributes of the host that every slot shows: its platform, its processor, its memory and its load.

use std::net::IpAddr;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::Daemon;
use eyrie_host::process::read_proc;

/// A slot's `CondorScratchDir`. A schedd puts this in for `$$(CondorScratchDir)`, and the starter replaces it with the
/// job's scratch folder, which is not known before.
pub(crate) const SCRATCH_DIR_MARK: &str = "#CoNdOrScRaTcHdIr#";

/// Attributes whose values are the texts of knobs.
const TEXT_KNOBS: [(&str, &str); 14] = [
    ("Arch", "ARCH"),
    ("OpSys", "OPSYS"),
    ("OpSysLegacy", "OPSYSLEGACY"),
    ("OpSysAndVer", "OPSYSANDVER"),
    ("OpSysName", "OPSYSNAME"),
    ("OpSysShortName", "OPSYSSHORTNAME"),
    ("OpSysLongName", "OPSYSLONGNAME"),
    ("UtsnameMachine", "UTSNAME_MACHINE"),
    ("UtsnameNodename", "UTSNAME_NODENAME"),
    ("UtsnameRelease", "UTSNAME_RELEASE"),
    ("UtsnameSysname", "UTSNAME_SYSNAME"),
    ("UtsnameVersion", "UTSNAME_VERSION"),
    ("UidDomain", "UID_DOMAIN"),
    ("FileSystemDomain", "FILESYSTEM_DOMAIN"),
];
/// The processor's flags that a slot shows as `has_<flag>`.
const ADVERTISED_CPU_FLAGS: &str = "ssse3 sse4_1 sse4_2 avx avx2 avx512f avx512dq avx512_vnni";
/// The flags that each level of x86-64 from the second on adds, in the kernel's names.
const MICROARCH_LEVELS: [&str; 3] = [
    "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3",
    "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "avx512f avx512bw avx512cd avx512dq avx512vl",
];

/// The attributes that stay as they are until the config is read again.
pub(crate) fn fixed_attributes(config: &Config) -> Result<Ad, BadKnob> {
    let mut ad = Ad::builder();
    for (name, knob) in TEXT_KNOBS {
        if let Some(text) = config.get(knob)? {
            ad.set(name, text);
        }
    }
    for (name, knob) in [("OpSysVer", "OPSYSVER"), ("OpSysMajorVer", "OPSYSMAJORVER")] {
        if let Some(number) = config.optional::<i64>(knob)? {
            ad.set(name, number);
        }
    }
    for ability in ["HasFileTransfer", "HasReconnect", "HasJobTransferPlugins", "HasPerFileEncryption"] {
        ad.set(ability, true);
    }
    ad.set("CondorScratchDir", SCRATCH_DIR_MARK).set("IsLocalStartd", false).set("HasStartDaemonAd", true);
    ad.set_text("EyrieSupportsJob", &eyrie_support::slot_requirement());
    ad.set("TotalVirtualMemory", virtual_memory_kib(&read_proc("/proc/meminfo")));
    describe_processor(&read_proc("/proc/cpuinfo"), &mut ad);
    Ok(ad.build())
}

/// The load average of the last minute.
pub(crate) fn load_average() -> f64 {
    read_proc("/proc/loadavg").split(' ').next().and_then(|figure| figure.parse().ok()).unwrap_or(0.0)
}

/// Whether a peer with this address is on the daemon's own host.
pub(crate) fn is_own_host(daemon: &Daemon, ip: IpAddr) -> bool {
    ip.is_loopback() || daemon.direct_address().sockets().iter().any(|own| own.ip() == ip)
}

fn describe_processor(cpuinfo: &str, ad: &mut AdBuilder) {
    let field = |wanted| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == wanted).map(|(_, value)| value.trim())
    };
    for (name, key) in [("CpuFamily", "cpu family"), ("CpuModelNumber", "model")] {
        if let Some(number) = field(key).and_then(|digits| digits.parse::<i64>().ok()) {
            ad.set(name, number);
        }
    }
    if let Some(kibibytes) = field("cache size").and_then(leading_number) {
        ad.set("CpuCacheSize", kibibytes);
    }
    let Some(flags) = field("flags") else { return };
    let has_flag = |flag| flags.split(' ').any(|own| own == flag);
    for flag in ADVERTISED_CPU_FLAGS.split(' ').filter(|flag| has_flag(*flag)) {
        ad.set(&format!("has_{flag}"), true);
    }
    let level = 1 + MICROARCH_LEVELS.iter().take_while(|level| level.split(' ').all(has_flag)).count();
    ad.set("Microarch", format!("x86_64-v{level}"));
}

/// All memory, and the swap space that is free.
fn virtual_memory_kib(meminfo: &str) -> i64 {
    let figure = |line: &str| leading_number(line.strip_prefix("MemTotal:").or(line.strip_prefix("SwapFree:"))?);
    meminfo.lines().filter_map(figure).sum()
}

fn leading_number(text: &str) -> Option<i64> {
    text.split_whitespace().next()?.parse().ok()
}
