//! Compiles the supervisor, which the library embeds. Cargo cannot yet make a library depend on a program.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=supervisor");
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name} for build scripts"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["supervisor/main.rs", "--edition=2024", "--crate-name=supervisor", "--target", &variable("TARGET")]);
    rustc.args(["-Cpanic=abort", "-Copt-level=s", "-Clto", "-Ccodegen-units=1", "-Cstrip=symbols"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.arg("-o").arg(Path::new(&variable("OUT_DIR")).join("supervisor"));
    assert!(rustc.status().is_ok_and(|status| status.success()), "the supervisor does not compile: {rustc:?}");
}
