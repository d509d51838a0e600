//! A scratch home in which to run the tool, and servers started there.

pub(crate) mod fleet;
pub(crate) mod proxy;
pub(crate) mod relay;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_ebbtide");
pub(crate) const MIB: usize = 1 << 20;

/// Holds `www`, the folder that is served, and is the working folder of every command.
pub(crate) struct Home {
    folder: tempfile::TempDir,
    logs: tempfile::TempDir,
    started: AtomicUsize,
}

impl Home {
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("www")).unwrap();
        Self {
            folder,
            logs: tempfile::tempdir().unwrap(),
            started: 0.into(),
        }
    }

    pub(crate) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(relative)
    }

    pub(crate) fn write(&self, relative: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub(crate) fn read(&self, relative: &str) -> Vec<u8> {
        fs::read(self.path(relative)).unwrap_or_else(|error| panic!("{relative}: {error}"))
    }

    pub(crate) fn text(&self, relative: &str) -> String {
        String::from_utf8(self.read(relative)).unwrap()
    }

    /// Zero for a file that is not there.
    pub(crate) fn size(&self, relative: &str) -> usize {
        fs::metadata(self.path(relative)).map_or(0, |found| found.len() as usize)
    }

    pub(crate) fn names(&self, relative: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(relative)).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub(crate) fn link(&self, relative: &str, target: impl AsRef<Path>) {
        std::os::unix::fs::symlink(target, self.path(relative)).unwrap();
    }

    /// The tool with the words of `line` as its arguments.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = self.program(BINARY);
        command.args(line.split_whitespace());
        command
    }

    /// The same, but unable to write past 256 blocks of a file, as if the disk were full.
    pub(crate) fn cramped(&self, line: &str) -> Command {
        let mut command = self.program("/bin/sh");
        command
            .args(["-c", r#"ulimit -f 256 && exec "$0" "$@""#, BINARY])
            .args(line.split_whitespace());
        command
    }

    pub(crate) fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.path("")).stdin(Stdio::null());
        command
            .env("HOME", self.path("home"))
            .env("XDG_DATA_HOME", self.path("home/data"));
        command.env_remove("QLOGDIR").env_remove("SSLKEYLOGFILE");
        command
    }

    pub(crate) fn spawn(&self, command: &mut Command) -> Process {
        let log = self
            .logs
            .path()
            .join(self.started.fetch_add(1, Ordering::Relaxed).to_string());
        let (stdout, stderr) = (log.with_extension("out"), log.with_extension("err"));
        command
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap());
        Process {
            child: command.spawn().unwrap(),
            stdout,
            stderr,
        }
    }

    pub(crate) fn start(&self, line: &str) -> Process {
        self.spawn(&mut self.command(line))
    }

    pub(crate) fn run(&self, line: &str) -> Outcome {
        self.start(line).wait()
    }

    /// Runs a command that must succeed, and returns its JSON.
    #[track_caller]
    pub(crate) fn ok(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).ok()
    }

    /// Runs a command that must fail in the given way, and returns its message.
    #[track_caller]
    pub(crate) fn fails(&self, kind: &str, line: &str) -> String {
        self.run(&format!("{line} --json")).failed(kind)
    }

    pub(crate) fn serve(&self, flags: &str) -> Server {
        self.server(&mut self.command(&format!("serve www {flags}")))
    }

    /// Accepts uploads from whoever has the file `token`.
    pub(crate) fn serve_uploads(&self) -> Server {
        if self.size("token") == 0 {
            self.ok("token token");
        }
        self.serve("--upload --token-file token")
    }

    pub(crate) fn server(&self, command: &mut Command) -> Server {
        let mut process = self.spawn(command.args(["--listen", "127.0.0.1:0", "--json"]));
        let hello = process.await_json();
        let listen = hello["listen"].as_array().unwrap().last().unwrap();
        let address = listen.as_str().unwrap().parse().unwrap();
        Server {
            process,
            address,
            pin: hello["pin"].as_str().unwrap().into(),
        }
    }
}

/// Killed when dropped.
pub(crate) struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub(crate) fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    /// The object by which a command that goes on running says that it is ready.
    pub(crate) fn await_json(&mut self) -> Value {
        let hello: Value = wait_for("the tool to be ready", || {
            assert!(!self.has_ended(), "{}", self.stderr());
            serde_json::from_slice(&fs::read(&self.stdout).unwrap()).ok()
        });
        assert_eq!(hello["ok"], true, "{hello}");
        hello
    }

    pub(crate) fn await_message(&self, text: &str) {
        wait_for(text, || self.stderr().contains(text).then_some(()));
    }

    pub(crate) fn wait(mut self) -> Outcome {
        let status = wait_for("the tool to exit", || self.child.try_wait().unwrap());
        Outcome {
            status,
            stdout: fs::read(&self.stdout).unwrap(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("a process said: {}", self.stderr());
        }
    }
}

pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) address: SocketAddr,
    pub(crate) pin: String,
}

impl Server {
    /// A URL on this server, and the flag by which to trust it.
    pub(crate) fn at(&self, path: &str) -> String {
        format!("https://{}{path} --pin {}", self.address, self.pin)
    }
}

pub(crate) struct Outcome {
    pub(crate) status: ExitStatus,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Outcome {
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}: {}", self.stderr))
    }

    #[track_caller]
    pub(crate) fn ok(&self) -> Value {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        assert_eq!(self.json()["ok"], true);
        self.json()
    }

    /// Checks that stderr ends with the one error line, which has a remedy, and returns that line.
    #[track_caller]
    pub(crate) fn failed(&self, kind: &str) -> String {
        let json = self.json();
        assert_eq!(
            (&json["ok"], &json["error"]["kind"]),
            (&false.into(), &kind.into()),
            "{}",
            self.stderr
        );
        let code = match kind {
            "usage" => 2,
            "interrupted" => 130,
            _ => 1,
        };
        assert_eq!(self.status.code(), Some(code));
        let errors: Vec<_> = self
            .stderr
            .lines()
            .skip_while(|line| !line.starts_with("error: "))
            .collect();
        assert!(
            errors.len() == 1 && errors[0].contains("; "),
            "{}",
            self.stderr
        );
        errors[0].to_owned()
    }
}

#[track_caller]
pub(crate) fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text:?}");
}

/// The deadline only keeps a hang from lasting for ever.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(180);
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(4));
    }
}

pub(crate) fn random(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Everything below a folder: its time, and for a file its content.
pub(crate) fn snapshot(root: &Path) -> BTreeMap<PathBuf, (SystemTime, Option<Vec<u8>>)> {
    let (mut all, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            let (path, metadata) = (entry.path(), entry.metadata().unwrap());
            let content = metadata.is_file().then(|| fs::read(&path).unwrap());
            all.insert(
                path.strip_prefix(root).unwrap().into(),
                (metadata.modified().unwrap(), content),
            );
            folders.extend(metadata.is_dir().then_some(path));
        }
    }
    all
}
