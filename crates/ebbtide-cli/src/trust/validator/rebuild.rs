//! Builds a stranger's source. A Cargo build can run any program, through build scripts, macros
//! and its own configuration, so all of it runs inside bubblewrap: with no network, no other
//! process, no privilege, and none of this machine's files but the system's and the toolchain's.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use ebbtide_plugin::MAX_PLUGIN_BYTES;

use crate::error::{Error, Kind, Result};
use crate::trust::limits;
use crate::trust::source::Source;

/// The plugin leaves by stdout, so nothing that the build writes reaches the disk.
const BUILD: &str = "cp -R /source/. . && cargo build --release --offline --quiet --jobs 1 \
                     --target wasm32-unknown-unknown >&2 && cat target/*/release/*.wasm";
/// What `timeout` exits with when the time is up, or when it has had to kill.
const TIMED_OUT: [Option<i32>; 3] = [Some(124), Some(137), None];

pub(super) struct Builder {
    toolchain: PathBuf,
    /// Holds the source, which the build can only read.
    scratch: PathBuf,
    patience: Duration,
}

/// What a script printed, or why it failed.
type Product = std::result::Result<Vec<u8>, String>;

impl Builder {
    /// Fails unless the sandbox works, since there is no building without it.
    pub(super) fn new(toolchain: &Path, folder: &Path) -> Result<Self> {
        let real = |path: &Path| fs::canonicalize(path).map_err(|e| Error::file("use", path, &e));
        let builder = Self {
            toolchain: real(toolchain)?,
            scratch: real(folder)?.join("rebuild"),
            patience: limits::BUILD_TIMEOUT,
        };
        let trial =
            "ls \"$(rustc --print target-libdir --target wasm32-unknown-unknown)\" && cargo -V";
        match builder.run(&Source::default(), trial)? {
            Ok(_) => Ok(builder),
            Err(cause) => Err(Error::usage(format!(
                "--rebuild does not work here: {cause}; it needs Linux with user namespaces, \
                 bubblewrap 0.8, and bin/cargo with the wasm32-unknown-unknown target in {}",
                toolchain.display()
            ))),
        }
    }

    pub(super) fn build(&self, source: &Source) -> Result<Product> {
        self.run(source, BUILD)
    }

    fn run(&self, source: &Source, script: &str) -> Result<Product> {
        let _left_by_a_crash = fs::remove_dir_all(&self.scratch);
        let product = self.unpack_and_run(source, script);
        let _tried_again_next_time = fs::remove_dir_all(&self.scratch);
        product
    }

    fn unpack_and_run(&self, source: &Source, script: &str) -> Result<Product> {
        let failed = |error| Error::io("cannot run a build", &error);
        fs::create_dir(&self.scratch).map_err(failed)?;
        match source.unpack(&self.scratch).map_err(failed) {
            Err(error) if error.kind == Kind::DiskFull => return Err(error),
            Err(_) => return Ok(Err("its paths cannot all be files".into())),
            Ok(()) => {}
        }
        let mut child = self.sandbox(script).spawn().map_err(failed)?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (product, complaints) = thread::scope(|scope| {
            let complaints = scope.spawn(|| beginning(stderr, limits::REASON_CHARS));
            let product = beginning(stdout, MAX_PLUGIN_BYTES + 1);
            (product, complaints.join().unwrap_or_default())
        });
        let status = child.wait().map_err(failed)?;
        Ok(match status.code() {
            Some(0) => Ok(product),
            code if TIMED_OUT.contains(&code) => Err("it ran out of time or memory".into()),
            _ => {
                let complaints = String::from_utf8_lossy(&complaints);
                Err(Vec::from_iter(complaints.split_whitespace()).join(" "))
            }
        })
    }

    fn sandbox(&self, script: &str) -> Command {
        let mut command = Command::new("timeout");
        let seconds = self.patience.as_secs().to_string();
        command.args(["--foreground", "--signal=KILL", &seconds, "bwrap"]);
        command.args([
            "--unshare-all",
            "--unshare-user",
            "--disable-userns",
            "--new-session",
        ]);
        command.args(["--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"]);
        command.args(["--die-with-parent", "--clearenv"]);
        for system in [
            "/usr/bin",
            "/usr/lib",
            "/usr/lib64",
            "/bin",
            "/lib",
            "/lib64",
        ] {
            command.args(["--ro-bind-try", system, system]);
        }
        command
            .arg("--ro-bind")
            .arg(&self.toolchain)
            .arg("/toolchain");
        command.arg("--ro-bind").arg(&self.scratch).arg("/source");
        command.args(["--proc", "/proc", "--remount-ro", "/proc"]);
        for device in ["/dev/null", "/dev/urandom"] {
            command.args(["--dev-bind", device, device]);
        }
        let disk = limits::BUILD_DISK_BYTES.to_string();
        command.args(["--size", &disk, "--tmpfs", "/tmp", "--dir", "/tmp/build"]);
        command.args(["--remount-ro", "/", "--chdir", "/tmp/build"]);
        command.args(["--setenv", "PATH", "/toolchain/bin:/usr/bin:/bin"]);
        command.args([
            "--setenv",
            "CARGO_HOME",
            "/tmp/cargo",
            "prlimit",
            "--core=0",
        ]);
        command.arg(format!("--as={}", limits::BUILD_MEMORY_BYTES));
        command.arg(format!("--nproc={}", limits::BUILD_TASKS));
        command.args(["sh", "-c", script]);
        // The sandbox's first process keeps its environment, where the build could read it.
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }
}

/// Reads to the end, so that the writer is never stuck, and keeps the first `limit` bytes.
fn beginning(pipe: Option<impl Read>, limit: usize) -> Vec<u8> {
    let mut kept = Vec::new();
    if let Some(mut pipe) = pipe {
        let read = pipe.by_ref().take(limit as u64).read_to_end(&mut kept);
        let _shows_in_the_result = read.and_then(|_| io::copy(&mut pipe, &mut io::sink()));
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs bubblewrap"]
    fn a_build_is_held_to_its_time_space_and_memory() {
        let folder = tempfile::tempdir().unwrap();
        let mut builder = Builder {
            toolchain: folder.path().into(),
            scratch: folder.path().join("rebuild"),
            patience: limits::BUILD_TIMEOUT,
        };
        let run =
            |builder: &Builder, script: &str| builder.run(&Source::default(), script).unwrap();
        for (script, within, beyond, cause) in [
            ("fallocate -l NM file", "250", "257", "No space left"),
            (
                "dd if=/dev/null of=/dev/null bs=NM count=1",
                "3000",
                "4097",
                "memory exhausted",
            ),
        ] {
            run(&builder, &script.replace('N', within)).unwrap();
            let refusal = run(&builder, &script.replace('N', beyond)).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
        builder.patience = Duration::from_secs(1);
        assert_eq!(
            run(&builder, "sleep 60").unwrap_err(),
            "it ran out of time or memory"
        );
    }

    #[test]
    #[ignore = "needs bubblewrap"]
    fn a_build_has_only_so_many_processes() {
        use std::os::unix::process::CommandExt;

        let builder = Builder {
            toolchain: "/usr/bin".into(),
            scratch: "/usr/bin".into(),
            patience: limits::BUILD_TIMEOUT,
        };
        // They end with the sandbox.
        let start = |count| {
            let mut command = builder.sandbox(&format!(
                "for n in $(seq {count}); do sleep 60 >/dev/null 2>&1 & done"
            ));
            // The kernel does not count the processes of root.
            if rustix::process::getuid().is_root() {
                command.uid(65534);
            }
            String::from_utf8(command.output().unwrap().stderr).unwrap()
        };
        assert_eq!(start(100), "");
        let refusal = start(140);
        assert!(refusal.contains("fork"), "{refusal}");
    }
}
