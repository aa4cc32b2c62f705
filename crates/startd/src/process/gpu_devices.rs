//! The GPUs' devices, and which of them a job is not to use.

use std::fs;
use std::path::{Path, PathBuf};

use crate::resources::SlotResource;

#[derive(Default)]
pub(super) struct GpuDevices {
    /// Each of NVIDIA's GPUs, and the one device through which programs compute on AMD's.
    all: Vec<PathBuf>,
    /// The UUID of each of NVIDIA's, in lower case, and its device.
    by_uuid: Vec<(String, PathBuf)>,
}

impl GpuDevices {
    /// `root` is the folder that holds `dev` and `proc`.
    pub(super) fn find(root: &Path) -> Self {
        let entries = |folder| fs::read_dir(root.join(folder)).into_iter().flatten().flatten();
        let is_gpu =
            |name: &str| name == "kfd" || name.strip_prefix("nvidia").is_some_and(|rest| rest.parse::<u32>().is_ok());
        let devices = entries("dev").filter(|device| device.file_name().to_str().is_some_and(is_gpu));
        let mut all = Vec::from_iter(devices.map(|device| device.path()));
        all.sort();
        let describe = |gpu: fs::DirEntry| {
            let text = fs::read_to_string(gpu.path().join("information")).ok()?;
            let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
            let minor: u32 = field("Device Minor:")?.parse().ok()?;
            Some((field("GPU UUID:")?.to_lowercase(), root.join(format!("dev/nvidia{minor}"))))
        };
        Self { all, by_uuid: entries("proc/driver/nvidia/gpus").filter_map(describe).collect() }
    }

    /// Whether the device of each of these GPUs is known.
    pub(super) fn knows(&self, gpus: &SlotResource) -> bool {
        self.devices_of(gpus).is_some()
    }

    /// From a job that has these GPUs. If the device of one is not known, any might be the job's, so none is hidden.
    pub(super) fn hidden_from(&self, gpus: Option<&SlotResource>) -> Vec<PathBuf> {
        let Some(gpus) = gpus.filter(|gpus| gpus.amount > 0) else { return self.all.clone() };
        let Some(own) = self.devices_of(gpus) else { return Vec::new() };
        self.all.iter().filter(|device| !own.contains(device)).cloned().collect()
    }

    fn devices_of(&self, gpus: &SlotResource) -> Option<Vec<&PathBuf>> {
        gpus.ids.as_ref()?.iter().map(|id| self.device_of(id)).collect()
    }

    /// An id is a UUID, or the start of exactly one. An index such as `CUDA0` follows CUDA's order, not the minor numbers.
    fn device_of(&self, id: &str) -> Option<&PathBuf> {
        let id = id.to_lowercase();
        id.strip_prefix("gpu-").filter(|digits| !digits.is_empty())?;
        let mut matching = self.by_uuid.iter().filter(|(uuid, _)| uuid.starts_with(&id));
        let (_, device) = matching.next()?;
        matching.next().is_none().then_some(device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_keeps_the_devices_of_its_ids_or_all_if_one_id_is_unknown() {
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
            let list = Vec::from_iter(ids.split_whitespace().map(Into::into));
            let gpus = SlotResource { name: "GPUs".into(), amount: list.len() as i64, ids: Some(list) };
            let hidden = devices.hidden_from(Some(&gpus));
            let names = Vec::from_iter(hidden.iter().map(|device| device.file_name().unwrap().to_str().unwrap()));
            assert_eq!(names.join(" "), expected, "{ids}");
            assert_eq!(devices.knows(&gpus), !expected.is_empty(), "{ids}");
        }
        let counted = SlotResource { name: "GPUs".into(), amount: 2, ids: None };
        assert!(!devices.knows(&counted) && devices.hidden_from(Some(&counted)).is_empty());
        assert_eq!(devices.hidden_from(None).len(), 5);
    }
}
