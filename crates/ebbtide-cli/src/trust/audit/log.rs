//! Reads the repository's log, and compares it with the links that others were shown.

use ebbtide_plugin::internal::{Chain, ChainError, Entry, Evidence, Link, Record, Signed};

use super::Audit;
use crate::error::Result;
use crate::trust::api::Page;
use crate::trust::limits;
use crate::trust::remote::Remote;

impl Audit {
    pub(super) async fn read_log(&mut self, repository: &Remote) -> Result<()> {
        let mut chain = Chain::new(repository.key);
        while self.links.len() <= limits::LOG_RECORDS {
            let Page(records) = repository
                .get(format!("log/{}", chain.next_index()))
                .await?;
            if records.is_empty() {
                return Ok(());
            }
            for record in records {
                if let Err(error) = chain.follow(&record) {
                    if let ChainError::Fork(evidence) = &error {
                        self.see_evidence((**evidence).clone());
                    }
                    return Err(repository.fault(format_args!("has broken its log: {error}")));
                }
                self.read_record(repository, record);
            }
        }
        Err(repository.fault("has a longer log than a repository may"))
    }

    fn read_record(&mut self, repository: &Remote, Record { link, entry }: Record) {
        match entry {
            Entry::Release(release) => {
                let name = release.binding.name.clone();
                let known = self.releases.entry(name.clone());
                let (_, releases) = known.or_insert_with(|| (link.clone(), Vec::new()));
                match releases
                    .first()
                    .is_none_or(|r| r.signer() == release.signer())
                {
                    true => releases.push(release),
                    false => {
                        let cause = format!("{repository} let a stranger publish {name}");
                        self.find(repository, format!("{cause}, in record {}", link.index));
                    }
                }
            }
            Entry::Root(root) => self.see_root(&root),
            Entry::Report(evidence) => self.see_evidence(*evidence),
            _ => {}
        }
        self.links.push(link);
    }

    /// Every link that the repository has shown anyone must be in its log.
    pub(super) fn compare_links(&mut self, repository: &Remote, shown: &[Signed<Link>]) {
        let shown = shown.iter().filter(|link| link.signer() == repository.key);
        let (shown, mut forks) = (Vec::from_iter(shown), Vec::new());
        for link in &shown {
            let logged = self.links.get(link.index as usize).or(self.links.last());
            let others = logged.into_iter().chain(shown.iter().copied());
            forks.extend(others.filter_map(|other| Evidence::of_links(other, link)));
        }
        forks.into_iter().for_each(|fork| self.see_evidence(fork));
        let length = self.links.len() as u64;
        if let Some(lost) = shown
            .iter()
            .find(|link| self.has_whole_log && link.index >= length)
        {
            let cause = format!("{repository} once signed record {}", lost.index);
            self.find(repository, format!("{cause}, but now shows only {length}"));
        }
    }
}
