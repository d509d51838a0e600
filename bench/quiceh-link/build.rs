//! Puts an empty `libssl.a` and `libcrypto.a` on the search path of this crate's dependents.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    let directory = env::var("OUT_DIR")?;
    for archive in ["libssl.a", "libcrypto.a"] {
        fs::write(Path::new(&directory).join(archive), "!<arch>\n")?;
    }
    println!("cargo::rustc-link-search=native={directory}");
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
