//! How long the machine's owner has been away, for `KeyboardIdle` and `ConsoleIdle`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eyrie_config::{BadKnob, Config};

pub(crate) struct KeyboardSettings {
    /// Slots up to this number see the keyboard, and the others an owner who is always away.
    pub(crate) keyboard_slots: usize,
    pub(crate) console_slots: usize,
    /// In the other slots, idleness counts from this many seconds before the startd started.
    pub(crate) disconnected_boost: i64,
    console_devices: Vec<PathBuf>,
}

/// The Unix times of the latest input.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct LastInput {
    /// The latest input on any terminal, or at the console.
    pub(crate) keyboard: i64,
    pub(crate) console: i64,
}

/// What is remembered of the console between two readings.
pub(crate) struct ConsoleActivity {
    /// The count of the input devices' interrupts at the last reading.
    interrupts: Option<u64>,
    last_event: i64,
}

impl KeyboardSettings {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let devices = config.list("CONSOLE_DEVICES")?;
        Ok(Self {
            keyboard_slots: config.optional("SLOTS_CONNECTED_TO_KEYBOARD")?.unwrap_or(0),
            console_slots: config.optional("SLOTS_CONNECTED_TO_CONSOLE")?.unwrap_or(0),
            disconnected_boost: config
                .optional::<i64>("DISCONNECTED_KEYBOARD_IDLE_BOOST")?
                .unwrap_or(1200)
                .clamp(0, 1 << 40),
            console_devices: devices.iter().map(|device| Path::new("/dev").join(device)).collect(),
        })
    }

    fn is_watched(&self) -> bool {
        self.keyboard_slots > 0 || self.console_slots > 0
    }
}

impl ConsoleActivity {
    /// Input from before the start shows in no count of interrupts, so the last input is taken to have been at the start.
    pub(crate) fn new(started: i64) -> Self {
        Self { interrupts: None, last_event: started }
    }

    /// Notes that `condor_kbdd` has seen input in a graphical session.
    pub(crate) fn note_event(&mut self, now: i64) {
        self.last_event = now;
    }

    /// Reads the interrupts and the terminals, whose access times the kernel sets when input is read from them.
    pub(crate) fn last_input(&mut self, settings: &KeyboardSettings, now: i64) -> LastInput {
        if !settings.is_watched() || eyrie_host::is_simulated() {
            return LastInput::default();
        }
        self.note_interrupts(&eyrie_host::process::read_proc("/proc/interrupts"), now);
        let accessed = |path: &PathBuf| Some(fs::metadata(path).ok()?.atime());
        let console = settings.console_devices.iter().filter_map(accessed).fold(self.last_event, i64::max);
        let terminals = [numbered_entries("/dev/pts", ""), numbered_entries("/dev", "tty")].concat();
        let keyboard = terminals.iter().filter_map(accessed).fold(console, i64::max);
        LastInput { keyboard: keyboard.min(now), console: console.min(now) }
    }

    /// A built-in keyboard or touchpad shows in the counts of its interrupts, whatever reads it.
    fn note_interrupts(&mut self, table: &str, now: i64) {
        let is_input = |line: &&str| ["i8042", "keyboard", "mouse"].iter().any(|name| line.contains(name));
        let counts = table.lines().filter(is_input).flat_map(|line| line.split_whitespace().skip(1));
        let total = counts.filter_map(|count| count.parse::<u64>().ok()).fold(0, u64::wrapping_add);
        if self.interrupts.replace(total).is_some_and(|before| before != total) {
            self.last_event = now;
        }
    }
}

/// The entries of a folder whose names are the prefix and a number.
fn numbered_entries(folder: &str, prefix: &str) -> Vec<PathBuf> {
    let is_numbered = |name: &str| name.strip_prefix(prefix).is_some_and(|digits| digits.parse::<u32>().is_ok());
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_str().is_some_and(is_numbered)).map(|entry| entry.path()).collect()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use eyrie_config::ConfigSource;

    use super::*;

    #[test]
    fn only_an_input_devices_interrupts_are_an_owner_at_work() {
        let mut console = ConsoleActivity::new(0);
        for (keys, timer, now, expected) in [(5, 1, 100, 0), (5, 2, 200, 0), (6, 2, 300, 300), (6, 3, 400, 300)] {
            console.note_interrupts(&format!("0: {timer} 0 IO-APIC timer\n1: 0 {keys} IO-APIC 1-edge i8042\n"), now);
            assert_eq!(console.last_event, expected);
        }
    }

    #[test]
    fn input_at_a_console_device_counts_for_the_keyboard_too() {
        let device = tempfile::NamedTempFile::new().unwrap();
        let accessed = UNIX_EPOCH + Duration::from_secs(5000);
        device.as_file().set_times(fs::FileTimes::new().set_accessed(accessed)).unwrap();
        let text = format!("SLOTS_CONNECTED_TO_CONSOLE = 1\nCONSOLE_DEVICES = {}", device.path().display());
        let settings =
            KeyboardSettings::read(&Config::load(&ConfigSource::text(&text), "STARTD", None).unwrap()).unwrap();
        let input = ConsoleActivity::new(0).last_input(&settings, 6000);
        assert!(input.console == 5000 && input.keyboard >= 5000, "{input:?}");
    }
}
