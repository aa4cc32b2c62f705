//! The device files of the machine's GPUs, for `STARTER_HIDE_GPU_DEVICES`.

use std::fs;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct GpuDevices {
    /// The device of each of NVIDIA's GPUs, and the one device through which programs compute on AMD's.
    all: Vec<PathBuf>,
    nvidia: Vec<NvidiaGpu>,
}

struct NvidiaGpu {
    /// The UUID is in lower case.
    uuid: String,
    device: PathBuf,
}

impl GpuDevices {
    pub fn of_this_machine() -> Self {
        Self::find("/".as_ref())
    }

    pub fn all(&self) -> &[PathBuf] {
        &self.all
    }

    /// The devices of all GPUs but those with these ids, or `None` if the device of one id is not known.
    pub fn other_than(&self, ids: &[impl AsRef<str>]) -> Option<Vec<PathBuf>> {
        let own: Vec<&PathBuf> = ids.iter().map(|id| self.device_of(id.as_ref())).collect::<Option<_>>()?;
        Some(self.all.iter().filter(|device| !own.contains(device)).cloned().collect())
    }

    /// `root` is the folder that holds `dev` and `proc`.
    fn find(root: &Path) -> Self {
        let entries = |folder| fs::read_dir(root.join(folder)).into_iter().flatten().flatten();
        let is_gpu =
            |name: &str| name == "kfd" || name.strip_prefix("nvidia").is_some_and(|rest| rest.parse::<u32>().is_ok());
        let devices = entries("dev").filter(|device| device.file_name().to_str().is_some_and(is_gpu));
        let mut all = Vec::from_iter(devices.map(|device| device.path()));
        all.sort();
        let read_gpu = |gpu: fs::DirEntry| {
            let text = fs::read_to_string(gpu.path().join("information")).ok()?;
            let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
            let minor: u32 = field("Device Minor:")?.parse().ok()?;
            Some(NvidiaGpu {
                uuid: field("GPU UUID:")?.to_lowercase(),
                device: root.join(format!("dev/nvidia{minor}")),
            })
        };
        Self { all, nvidia: entries("proc/driver/nvidia/gpus").filter_map(read_gpu).collect() }
    }

    /// An id is a UUID, or the start of exactly one. An index such as `CUDA0` follows CUDA's order, not the minor numbers.
    fn device_of(&self, id: &str) -> Option<&PathBuf> {
        let id = id.to_lowercase();
        if id.strip_prefix("gpu-")?.is_empty() {
            return None;
        }
        let mut matching = self.nvidia.iter().filter(|gpu| gpu.uuid.starts_with(&id));
        let gpu = matching.next()?;
        matching.next().is_none().then_some(&gpu.device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_other_gpus_devices_are_known_only_if_each_id_names_one_gpu() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("dev")).unwrap();
        for name in ["kfd", "nvidia0", "nvidia1", "nvidia10", "nvidia2", "nvidiactl", "nvidia-uvm"] {
            fs::write(root.path().join("dev").join(name), "").unwrap();
        }
        let uuids = [("1a2b3c4d", "10"), ("1a2bffff", "0"), ("99999999", "1"), ("????????", "2"), ("77777777", "?")];
        for (bus, (uuid, minor)) in uuids.into_iter().enumerate() {
            let folder = root.path().join(format!("proc/driver/nvidia/gpus/0000:0{bus}:00.0"));
            fs::create_dir_all(&folder).unwrap();
            let text = format!(
                "Model: \t\t Tesla T4\nGPU UUID: \t GPU-{uuid}-0000-1111-2222-333344445555\nDevice Minor: \t {minor}\n"
            );
            fs::write(folder.join("information"), text).unwrap();
        }
        let devices = GpuDevices::find(root.path());
        for (ids, expected) in [
            ("", "kfd nvidia0 nvidia1 nvidia10 nvidia2"),
            ("GPU-1a2b3c4d", "kfd nvidia0 nvidia1 nvidia2"),
            ("GPU-1A2BFFFF GPU-99999999-0000-1111-2222-333344445555", "kfd nvidia10 nvidia2"),
            ("GPU-99999999 GPU-99999999", "kfd nvidia0 nvidia10 nvidia2"),
            ("GPU-1a2b", ""),
            ("GPU-1a2b3c4d GPU-55555555", ""),
            ("GPU-77777777", ""),
            ("GPU-", ""),
            ("CUDA0", ""),
            ("0", ""),
            ("MIG-1a2b3c4d", ""),
        ] {
            let others = devices.other_than(&Vec::from_iter(ids.split_whitespace()));
            assert_eq!(others.is_some(), !expected.is_empty(), "{ids}");
            let names = others.iter().flatten().map(|device| device.file_name().unwrap().to_str().unwrap());
            assert_eq!(Vec::from_iter(names).join(" "), expected, "{ids}");
        }
        assert_eq!(devices.all().len(), 5);
    }
}
