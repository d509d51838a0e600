//! A native extension, through the tokio API.

use ebbtide::Carrier;
use ebbtide::extension::{
    Anchor, AttachError, Call, CallError, Context, Definition, Extension, Fault, Operation,
};

use crate::support::*;

const NOTE: u64 = 0x4242;

/// Carries the application's last note to the peer's application.
struct Notes(Vec<u8>);

impl Extension for Notes {
    fn run(&mut self, context: &mut Context<'_>, call: Call<'_>) -> Result<u64, Fault> {
        match call.operation {
            Operation::WriteFrame(_) => call.output.append(&mut self.0),
            Operation::ProcessFrame(_) => context.message(call.input),
            _ if call.input.is_empty() => return Err(Fault::new("an empty note")),
            _ => {
                self.0 = call.input.into();
                context.reserve_frame(NOTE, self.0.len())?;
            }
        }
        Ok(0)
    }
}

fn notes(name: &str) -> Definition {
    Definition::new(name, || Ok(Box::new(Notes(Vec::new()))))
}

#[test]
fn a_call_wakes_the_driver_and_a_message_wakes_its_reader() {
    run_on_each_carrier(async || {
        let definition = notes("notes")
            .hook(Operation::Named("notes.send".into()), Anchor::External)
            .hook(Operation::WriteFrame(NOTE), Anchor::Replace)
            .hook(Operation::ProcessFrame(NOTE), Anchor::Replace)
            .agreement("notes/1");
        let setup = Setup::new().transport(|config| config.extension(definition).unwrap());
        let pair = setup.pair().await;
        let attached = pair.client.attach_extension(notes("late"));
        if pair.client.carrier() != Carrier::Quic {
            assert_eq!(attached, Err(AttachError::Unavailable));
            assert!(pair.client.extensions().is_empty());
            let sent = pair.client.call_extension("notes.send", b"hello");
            return assert_eq!(sent, Err(CallError::Unknown));
        }
        assert_eq!(pair.client.extensions(), ["notes", "late"]);

        let server = pair.server.clone();
        let reader = parked(async move { server.read_extension_message("notes").await }).await;
        pair.client.call_extension("notes.send", b"hello").unwrap();
        assert_eq!(reader.await.unwrap().unwrap(), "hello");

        pair.client.call_extension("notes.send", b"").unwrap_err();
        let reason = pair
            .server
            .read_extension_message("notes")
            .await
            .unwrap_err();
        let expected = "extension notes failed in notes.send: an empty note";
        assert!(reason.to_string().ends_with(expected), "{reason}");
    });
}
