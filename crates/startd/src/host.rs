//! What every slot says about the machine.

use std::path::Path;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_config::{BadKnob, Config};

const TEXTS: [(&str, &str); 14] = [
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
const SHOWN_FLAGS: &str = "ssse3 sse4_1 sse4_2 avx avx2 avx512f avx512dq avx512_vnni";
/// What each level of x86-64 from the second on adds, in the kernel's names.
const LEVELS: [&str; 3] = [
    "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3",
    "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "avx512f avx512bw avx512cd avx512dq avx512vl",
];

/// Those that do not change.
pub(crate) fn facts(config: &Config) -> Result<AdBuilder, BadKnob> {
    let mut ad = Ad::builder();
    for (name, knob) in TEXTS {
        config.get(knob)?.map(|text| ad.set(name, text));
    }
    for (name, knob) in [("OpSysVer", "OPSYSVER"), ("OpSysMajorVer", "OPSYSMAJORVER")] {
        config.optional::<i64>(knob)?.map(|number| ad.set(name, number));
    }
    for ability in ["HasFileTransfer", "HasReconnect", "HasJobTransferPlugins", "HasPerFileEncryption"] {
        ad.set(ability, true);
    }
    // `$$(CondorScratchDir)` gives this mark, for which the job's folder is put in once it is known.
    ad.set("CondorScratchDir", "#CoNdOrScRaTcHdIr#").set("IsLocalStartd", false);
    ad.set("HasStartDaemonAd", true).set_text("EyrieSupportsJob", &eyrie_support::slot_requirement());
    Ok(ad)
}

pub(crate) fn describe_hardware(ad: &mut AdBuilder) {
    ad.set("TotalVirtualMemory", virtual_memory(&eyrie_host::process::read_proc("/proc/meminfo")));
    describe_processor(&eyrie_host::process::read_proc("/proc/cpuinfo"), ad);
}

fn describe_processor(cpuinfo: &str, ad: &mut AdBuilder) {
    let field = |name| {
        cpuinfo.lines().filter_map(|line| line.split_once(':')).find(|it| it.0.trim() == name).map(|it| it.1.trim())
    };
    for (name, key) in [("CpuFamily", "cpu family"), ("CpuModelNumber", "model")] {
        field(key).and_then(|digits| digits.parse::<i64>().ok()).map(|number| ad.set(name, number));
    }
    if let Some(kibibytes) = field("cache size").and_then(leading_number) {
        ad.set("CpuCacheSize", kibibytes);
    }
    let Some(flags) = field("flags") else { return };
    let has = |flag| flags.split(' ').any(|own| own == flag);
    SHOWN_FLAGS.split(' ').filter(|flag| has(*flag)).for_each(|flag| _ = ad.set(&format!("has_{flag}"), true));
    ad.set("Microarch", format!("x86_64-v{}", 1 + LEVELS.iter().take_while(|level| level.split(' ').all(has)).count()));
}

/// In KiB: all memory, and the swap space that is free.
fn virtual_memory(meminfo: &str) -> i64 {
    let figure = |line: &str| leading_number(line.strip_prefix("MemTotal:").or(line.strip_prefix("SwapFree:"))?);
    meminfo.lines().filter_map(figure).sum()
}

fn leading_number(text: &str) -> Option<i64> {
    text.split_whitespace().next()?.parse().ok()
}

pub(crate) fn load() -> f64 {
    let text = eyrie_host::process::read_proc("/proc/loadavg");
    text.split(' ').next().and_then(|figure| figure.parse().ok()).unwrap_or(0.0)
}

/// In KiB, where the folder is or will be.
pub(crate) fn free_disk(folder: &Path) -> i64 {
    let disk = folder.ancestors().find_map(|folder| eyrie_host::disk::space(folder).ok());
    disk.map_or(0, |disk| (disk.free_bytes / 1024) as i64)
}
