//! Trusting what the operating system trusts. On Linux, two variables say what that is.

use std::process::Command;
use std::{env, fs};

use ebbtide::{ClientConfig, ConnectionError, ServerConfig};

use crate::support::*;

/// The folder with the trusted certificate and its key, in the process that the test starts.
const FOLDER: &str = "EBBTIDE_TEST_IDENTITY";

#[test]
fn the_systems_roots_are_trusted_and_no_others() {
    let Some(folder) = env::var_os(FOLDER).map(std::path::PathBuf::from) else {
        return run_again_with_our_own_root();
    };
    run(async {
        let certificate = fs::read(folder.join("certificate")).unwrap();
        let key = fs::read(folder.join("key")).unwrap().try_into().unwrap();
        let mut setup = Setup::new();
        setup.client = ClientConfig::with_platform_verifier().unwrap();

        let (client, stranger) = (setup.client_at(V4), setup.server_at(V4));
        let connecting = client.connect(stranger.local_addr().unwrap(), "localhost");
        let _accepted = stranger.accept().await.unwrap().accept().unwrap();
        let error = connecting.unwrap().await.unwrap_err();
        assert!(
            matches!(error, ConnectionError::TransportError(_)),
            "{error}"
        );
        assert!(error.to_string().contains("certificate"), "{error}");

        setup.server = ServerConfig::with_single_cert(vec![certificate.into()], key).unwrap();
        setup.pair().await.exchange(KIB).await;
    });
}

/// A process that has other threads cannot safely change its own environment.
fn run_again_with_our_own_root() {
    let folder = env::temp_dir().join(format!("ebbtide-roots-{}", std::process::id()));
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("certificate"), made.cert.der()).unwrap();
    fs::write(folder.join("key"), made.signing_key.serialize_der()).unwrap();
    fs::write(folder.join("roots.pem"), made.cert.pem()).unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .arg("platform::")
        .env(FOLDER, &folder)
        .env("SSL_CERT_FILE", folder.join("roots.pem"))
        .env_remove("SSL_CERT_DIR")
        .output();
    fs::remove_dir_all(folder).unwrap();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}
