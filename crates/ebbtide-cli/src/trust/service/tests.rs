//! The sizes and times that a service and its clients allow each other.

use std::time::Duration;

use ebbtide_h3::{ClientConnection, Server};
use tokio::time::{Instant, sleep};

use super::*;
use crate::testing;
use crate::trust::remote::Remote;

/// Answers with an empty file, padded to as many bytes as the path says.
struct Padded;

impl Routes for Padded {
    fn answer(&self, path: &[&str], _: Option<&[u8]>) -> Answer {
        let (json, len) = (
            File(Blob(Vec::new())).to_json(),
            path[0].parse::<usize>().unwrap(),
        );
        Ok([vec![b' '; len - json.len()], json].concat())
    }
}

/// A service, and a client of it.
async fn connected() -> (Service, ClientConnection) {
    let (endpoint, credentials) = testing::server(testing::patient());
    let service = Service::new(Arc::new(Padded), credentials);
    let (served, at) = (service.clone(), endpoint.clone());
    tokio::spawn(async move { Server::default().serve(&at, served).await });
    let connection = testing::connect(&endpoint, testing::patient()).await;
    (
        service,
        ClientConnection::new(connection, Default::default()),
    )
}

async fn post(client: ClientConnection, body: Body) -> u16 {
    let request = Request::post("https://localhost/v1/100")
        .body(body)
        .unwrap();
    client.send(request).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_long_request_is_refused() {
    let (_, client) = connected().await;
    for (len, status) in [
        (limits::REQUEST_BYTES, 200),
        (limits::REQUEST_BYTES + 1, 400),
    ] {
        assert_eq!(
            post(client.clone(), protocol::full(vec![0; len])).await,
            status
        );
    }
}

#[tokio::test]
async fn uploads_that_never_come_hold_others_up_for_half_a_minute() {
    let ((service, client), start) = (connected().await, Instant::now());
    let stall = |_| tokio::spawn(post(client.clone(), testing::silence()));
    let stalled = Vec::from_iter((0..32).map(stall));
    while service.uploads.available_permits() > 0 {
        sleep(Duration::from_millis(1)).await;
    }
    tokio::time::pause();
    assert_eq!(post(client, protocol::full("")).await, 200);
    assert!(start.elapsed().as_secs() >= 30);
    for upload in stalled {
        assert_eq!(upload.await.unwrap(), 400);
    }
}

#[tokio::test]
async fn responses_that_nobody_reads_make_a_service_busy_until_they_are_dropped() {
    let (service, _) = connected().await;
    let get = async || {
        let request = Request::get("/v1/1048576").body(ebbtide_h3::Body::empty());
        service.clone().answer(request.unwrap()).await
    };
    let _others = service
        .unread
        .try_acquire_many(limits::UNREAD_KIB as u32 - 1024)
        .unwrap();
    let unread = get().await.ok().unwrap();
    assert_eq!(
        get().await.err().unwrap().0,
        StatusCode::SERVICE_UNAVAILABLE
    );
    drop(unread);
    assert!(get().await.is_ok());
}

#[tokio::test]
async fn a_client_refuses_a_long_response() {
    let folder = tempfile::tempdir().unwrap();
    let [key, cert] = ["key.pem", "cert.pem"].map(|name| folder.path().join(name));
    keys::create_if_missing(&key).unwrap();
    fs::write(&cert, keys::certificate(&key).unwrap()).unwrap();
    let public = keys::load(&key).unwrap().public();
    let server = ServerArgs {
        listen: vec![testing::LOOPBACK],
        ..ServerArgs::default()
    };
    let common = CommonArgs {
        cert: Some(cert),
        key: Some(key),
        ..CommonArgs::default()
    };
    let mut host = Host::start(&server, &common, |config| {
        _ = config.alpn(&[ebbtide_h3::ALPN])
    })
    .unwrap();
    let service = Service::new(Arc::new(Padded), host.credentials.clone());
    let serving = host.spawn(|endpoint, _| {
        let service = service.clone();
        Ok(async move { Server::default().serve(&endpoint, service).await })
    });
    tokio::spawn(serving.unwrap());
    let policy = format!(
        "repository = {{ key = '{public}', url = 'https://{}' }}",
        host.addresses[0]
    );

    let remote = Remote::repository(&policy.parse().unwrap()).unwrap();
    assert!(remote.get::<File>(limits::RESPONSE_BYTES).await.is_ok());
    let refusal = remote
        .get::<File>(limits::RESPONSE_BYTES + 1)
        .await
        .err()
        .unwrap();
    assert!(refusal.message.contains("exceeds the limit"), "{refusal}");
}
