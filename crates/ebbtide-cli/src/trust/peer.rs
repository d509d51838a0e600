//! `--offer-plugin` and `--plugin-policy`: this process's part in the exchange.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use ebbtide::{Connection, TransportConfig};
use ebbtide_plugin::exchange::{Builder, Event, Exchange, ExchangeError};
use ebbtide_plugin::internal::VerifierExt;
use ebbtide_plugin::trust::{Cause, Name, Verifier};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::remote::{Remote, Troubles};
use super::{fetch, limits, policy};
use crate::args::CommonArgs;
use crate::error::{Error, Result};
use crate::files::blocking;
use crate::signals::Stop;
use crate::{block_on, console, plugin};

/// How often a client that has finished looks whether a plugin is still on its way.
const LINGER_STEP: Duration = Duration::from_millis(5);

/// All connections of a process share one cache, and one set of compiled plugins.
static PEER: OnceLock<Peer> = OnceLock::new();

struct Peer {
    verifier: Verifier,
    exchange: Exchange,
    offers: Vec<Name>,
    /// Held while the services are being asked.
    refreshing: tokio::sync::Mutex<()>,
    troubles: Troubles,
}

/// Gives the exchange to each QUIC connection, beside the plugins that `config` has already.
pub(crate) fn install(args: &CommonArgs, config: &mut TransportConfig) -> Result<()> {
    let Some(path) = &args.exchange.plugin_policy else {
        return Ok(());
    };
    let peer = match PEER.get() {
        Some(peer) => peer,
        None => {
            let verifier = policy::strict_verifier(path)?;
            let exchange = load(&verifier, args, config)?;
            let peer = PEER.get_or_init(|| Peer {
                verifier,
                exchange,
                offers: args.exchange.offer_plugin.clone(),
                refreshing: Default::default(),
                troubles: Troubles::default(),
            });
            tokio::spawn(peer.keep_fresh());
            peer
        }
    };
    let added = config.extension(peer.exchange.definition()).map(drop);
    added.map_err(|error| Error::usage(format!("cannot exchange plugins: {error}; check --plugin")))
}

/// Lets a client that has shown its token send and receive plugins.
pub(crate) fn admit(connection: &Connection) {
    if PEER.get().is_some() {
        // It fails where there is no exchange to begin, as over TCP.
        let _ = connection.call_extension(Exchange::ADMIT, &[]);
    }
}

/// The files of the tokens that this process shows to the policy's services.
pub(crate) fn token_files() -> impl Iterator<Item = PathBuf> {
    let policy = PEER.get().map(|peer| peer.verifier.policy());
    let services = policy.into_iter().flat_map(policy::services);
    services.filter_map(|service| service.token_file.clone())
}

/// Loads the cache, and fetches any offer that it lacks. Nothing else waits for a service.
fn load(verifier: &Verifier, args: &CommonArgs, beside: &TransportConfig) -> Result<Exchange> {
    let (offers, mut fetched) = (&args.exchange.offer_plugin, HashSet::new());
    loop {
        let builder = Exchange::builder(verifier.clone(), plugin::host()?)
            .beside(beside.clone())
            .guarded(args.token_file.is_some());
        let builder = offers.iter().cloned().fold(builder, Builder::offer);
        let lacking = match builder.on_event(teller(offers.to_vec())).build() {
            Ok(exchange) => return Ok(exchange),
            Err(ExchangeError::Missing(name)) if !fetched.contains(&name) => name,
            Err(ExchangeError::Refused(refusal)) => {
                let offer = offers.iter().find(|name| name.as_str() == refusal.plugin);
                let name = offer.filter(|name| !fetched.contains(*name));
                console::detail(&refusal);
                name.ok_or(refusal)?.clone()
            }
            Err(error) => return Err(Error::usage(format!("{error}; see --help"))),
        };
        // This thread is inside its own event loop, which has no connection to serve yet.
        let fetch = || block_on(async { fetch::fetch(verifier, &lacking).await.map(drop) });
        let outcome = std::thread::scope(|scope| scope.spawn(fetch).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        fetched.insert(lacking);
    }
}

/// Keeps a client that has done its work a little longer, if a plugin or news is still on its way.
pub(crate) async fn settle() {
    let Some(peer) = PEER.get() else { return };
    let exchanged = linger(|| peer.exchange.is_idle());
    let refreshed = timeout(limits::STRAGGLER_TIMEOUT, peer.refreshing.lock());
    let Ok(mut stop) = Stop::listen() else { return };
    tokio::select! {
        (exchanged, _) = async { tokio::join!(exchanged, refreshed) } => {
            if !exchanged {
                console::warn("gave up waiting for a plugin that was still on its way");
            }
        }
        () = stop.requested() => {}
    }
}

/// Returns whether the exchange came to its end in time.
async fn linger(is_idle: impl Fn() -> bool) -> bool {
    let idle = async {
        while !is_idle() {
            sleep(LINGER_STEP).await;
        }
    };
    timeout(limits::LINGER_TIMEOUT, idle).await.is_ok()
}

/// Says what becomes of plugins. One that has lapsed is mentioned once, and only with `-v` unless
/// it matters: the cache may hold plugins for other policies and other peers.
fn teller(offers: Vec<Name>) -> impl Fn(Event) + Send + Sync {
    let lapsed = Mutex::new(HashSet::new());
    move |event| match event {
        Event::Received(binding) => console::note(format_args!(
            "received plugin {}, to be used from the next connection on",
            binding.name
        )),
        Event::Refused(refusal) => console::warn(format_args!("{refusal}; going on without it")),
        Event::Lapsed(refusal) => {
            let matters = matches!(*refusal.cause, Cause::Cache(_) | Cause::Misbehaved(..))
                || offers.iter().any(|name| name.as_str() == refusal.plugin);
            let case = (
                refusal.plugin.clone(),
                std::mem::discriminant(&*refusal.cause),
            );
            let is_new = (lapsed.lock().unwrap_or_else(PoisonError::into_inner)).insert(case);
            match (is_new, matters) {
                (true, true) => console::warn(format_args!("{refusal}; going on without it")),
                (true, false) => console::detail(refusal),
                (false, _) => {}
            }
        }
        _ => {}
    }
}

impl Peer {
    /// Proofs that are shown to others must keep up with the trees. For the rest, once an epoch
    /// will do.
    fn interval(&self) -> Duration {
        let epoch = self.verifier.policy().epoch();
        match self.offers.is_empty() {
            true => epoch,
            false => (epoch / 2).min(super::POLL_INTERVAL),
        }
    }

    async fn keep_fresh(&self) {
        loop {
            self.refresh().await;
            let exchange = self.exchange.clone();
            blocking(move || exchange.reload()).await;
            sleep(self.interval().min(super::POLL_INTERVAL)).await;
        }
    }

    async fn refresh(&self) {
        let _refreshing = self.refreshing.lock().await;
        let (policy, cache) = (self.verifier.policy(), self.verifier.cache());
        let mut services = Remote::validators(policy);
        services.extend(Remote::repository(policy));
        let is_due = |s: &Remote| {
            cache
                .since_refresh(s.key)
                .is_none_or(|age| age >= policy.epoch())
        };
        if self.offers.is_empty() && !services.iter().any(is_due) {
            return;
        }
        // Whether or not they answer, so that one that is down does not delay every run.
        for service in &services {
            self.troubles.note(
                "cache",
                cache.mark_refreshed(service.key).map_err(Error::from),
            );
        }
        let mut others = cache.plugins().unwrap_or_default();
        others.retain(|name| policy.accepts(name) && !self.offers.contains(name));
        let plugins = self.offers.iter().chain(&others);
        // Fetching a plugin brings the news too.
        if plugins.clone().next().is_none() {
            let news = services
                .iter()
                .map(|s| fetch::hear_news(&self.verifier, s, "news"));
            join_all(news)
                .await
                .into_iter()
                .filter_map(Result::err)
                .for_each(console::detail);
        }
        for name in plugins {
            let outcome = fetch::fetch(&self.verifier, name).await;
            match self.offers.contains(name) {
                true => drop(self.troubles.note(name.as_str(), outcome)),
                false => outcome.err().into_iter().for_each(console::detail),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_client_stays_only_so_long_for_a_plugin() {
        for (needed, stayed) in [(19, 19), (3600, 20)] {
            let start = tokio::time::Instant::now();
            let has_come = linger(|| start.elapsed().as_secs() >= needed).await;
            assert_eq!(
                (has_come, start.elapsed().as_secs()),
                (needed == stayed, stayed)
            );
        }
    }
}
