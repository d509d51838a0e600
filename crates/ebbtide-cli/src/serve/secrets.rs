//! The server's own files, which may well lie inside the folder that it serves.
//!
//! They are known by inode, so that no link or other spelling reaches them, and are looked up anew
//! for each request, since a renewal replaces them. The one that it moves aside stays hidden.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use cap_std::fs::Dir;

use crate::args::{CommonArgs, ServerArgs};
use crate::files::{self, FileId, Version, folder, id_at};
use crate::tls::Identity;
use crate::transport::path_from_env;

pub(super) struct Secrets {
    /// Never read, listed or written.
    private: Vec<PathBuf>,
    /// Never written, since they decide who the server is, whom it admits and what it runs.
    public: Vec<PathBuf>,
    /// What has been under a private path, kept open so that no other file can get its inode.
    seen: Mutex<HashMap<FileId, File>>,
}

impl Secrets {
    pub(super) fn new(server: &ServerArgs, common: &CommonArgs) -> Self {
        let mut private = vec![
            common.key.clone(),
            common.token_file.clone(),
            server.operations.ticket_key.clone(),
            server.operations.lb_key.clone(),
            Identity::stored_path(),
            path_from_env("SSLKEYLOGFILE"),
        ];
        let mut public = Vec::new();
        for path in [&common.cert, &server.client_ca].into_iter().flatten() {
            match crate::tls::may_hold_key(path) {
                true => private.push(Some(path.clone())),
                false => public.push(path.clone()),
            }
        }
        #[cfg(feature = "plugins")]
        {
            private.extend(crate::trust::token_files().map(Some));
            public.extend(common.exchange.plugin_policy.clone());
            public.extend(common.plugin.iter().filter_map(crate::plugin::Spec::file));
        }
        let secrets = Self {
            private: private.into_iter().flatten().collect(),
            public,
            seen: Mutex::default(),
        };
        // They may be moved before the first request.
        secrets.hidden();
        secrets
    }

    pub(super) fn hidden(&self) -> Vec<FileId> {
        let current = self
            .private
            .iter()
            .filter_map(|path| Some((path, id_at(path)?)));
        let current: Vec<_> = current.collect();
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        for (path, id) in &current {
            // Opening a pipe could wait for ever.
            if !seen.contains_key(id)
                && path.is_file()
                && let Ok(file) = File::open(path)
                && let Ok(opened) = file.metadata()
            {
                seen.retain(|_, old| !old.metadata().is_ok_and(|old| old.nlink() == 0));
                seen.insert(Version::of(&opened).id, file);
            }
        }
        current
            .iter()
            .map(|(_, id)| id)
            .chain(seen.keys())
            .copied()
            .collect()
    }

    /// Whether an upload of `name` into `parent` would replace one of the files, or take the place
    /// of one that is missing just now.
    pub(super) fn occupy(&self, parent: &Dir, name: &OsStr) -> io::Result<bool> {
        let parent_id = folder::id(&parent.dir_metadata()?);
        let existing = parent
            .symlink_metadata(name)
            .ok()
            .map(|metadata| folder::id(&metadata));
        if existing.is_some_and(|id| self.hidden().contains(&id)) {
            return Ok(true);
        }
        Ok(self.private.iter().chain(&self.public).any(|path| {
            let same_place = || {
                files::resolve(path).is_ok_and(|path| {
                    path.file_name()
                        .is_some_and(|own| own.eq_ignore_ascii_case(name))
                        && path.parent().and_then(id_at) == Some(parent_id)
                })
            };
            id_at(path).map_or_else(same_place, |id| Some(id) == existing)
        }))
    }
}
