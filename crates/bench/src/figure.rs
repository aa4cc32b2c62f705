//! Numbers as tables and charts show them.

/// About three significant digits, with commas between thousands.
pub(super) fn figure(value: Option<f64>) -> String {
    match value {
        None => "-".into(),
        Some(value) if value >= 100.0 || value.fract() == 0.0 => {
            indicatif::HumanCount(value.round() as u64).to_string()
        }
        Some(value) => {
            let places = (2.0 - value.abs().log10().floor()).clamp(1.0, 4.0) as usize;
            format!("{value:.places$}").trim_end_matches('0').trim_end_matches('.').into()
        }
    }
}
