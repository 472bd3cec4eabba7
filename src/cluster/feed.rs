//! Keeps one kind of object in the cache current, and knows up to when it is.
//!
//! A silent watch proves nothing: the server may be cut off from etcd, or the connection dead.
//! So the feed calls itself current only as of a proof. A proof is a consistent read, which
//! gives the newest version, and then a short watch that reaches that version or runs dry.
//! A list from the server's watch cache may be old, so it too counts only after a proof, unless
//! the server is recent enough to answer a consistent read from there.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::IgnoredAny;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};

use super::cache::Resource;
use super::client::Failure;
use super::collection::Collection;
use super::decode::Changes;
use super::objects::{Change, Page};
use super::{Shared, locked};
use crate::report::metrics::ApiFailure;

const PAGE: u32 = 500;
const PAGE_TIME: Duration = Duration::from_secs(30);
const PROOF_TIME: Duration = Duration::from_secs(8);
/// The least time between two proofs.
const PROOF_GAP: Duration = Duration::from_secs(2);
/// A short watch has run dry if the server ends it after sending nothing for this long.
const DRY: Duration = Duration::from_millis(500);
/// The server sends a bookmark every minute, but only if its version of that kind has moved.
const MAX_SILENCE: Duration = Duration::from_secs(75);
/// Three times kube-proxy's, to make up for the proofs.
const WATCH_TIME: Duration = Duration::from_secs(1800);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(16);
/// A rollout, or a restart of the API server, makes a whole fleet list. This spreads it out.
const MAX_LIST_DELAY: Duration = Duration::from_secs(3);
/// A server that keeps failing spends at most one part in this many of the time on our lists.
const LIST_REST_PER_WORK: u32 = 10;
const MAX_LIST_REST: Duration = Duration::from_secs(300);

/// Lists and watches one collection.
pub struct Feed<T> {
    shared: Arc<Shared>,
    collection: Collection,
    /// The version that the cache is at; `None` until it is listed.
    version: Option<String>,
    /// Requests for a proof up to this moment have been answered.
    answered: Instant,
    /// The last list from the watch cache took too long, or never got its proof.
    is_cached_list_in_doubt: bool,
    /// A list from the watch cache has been too long, and would be so again.
    needs_pages: bool,
    next_list: Instant,
    kind: PhantomData<fn() -> T>,
}

pub fn random_list_delay() -> Duration {
    MAX_LIST_DELAY.mul_f64(fastrand::f64())
}

/// Between half and all of `time`, so that a fleet does not act in step.
fn jitter(time: Duration) -> Duration {
    time.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Ends early if a proof has been asked for since `answered`, because a repair may wait for it.
async fn delay_list(delay: Duration, asked: &watch::Sender<Instant>, answered: Instant) {
    let mut asked = asked.subscribe();
    let _ = timeout(delay, asked.wait_for(|&asked| asked > answered)).await;
}

fn number(version: Option<&str>) -> Option<u64> {
    version?.parse().ok()
}

impl<T: Resource> Feed<T> {
    pub fn new(shared: &Arc<Shared>, collection: Collection) -> Self {
        Self {
            shared: shared.clone(),
            collection,
            version: None,
            answered: *shared.asked.borrow(),
            is_cached_list_in_doubt: false,
            needs_pages: false,
            next_list: Instant::now(),
            kind: PhantomData,
        }
    }

    pub async fn run(mut self) {
        let mut retry = FIRST_RETRY;
        loop {
            let started = Instant::now();
            let Err(failure) = self.follow().await;
            if failure.code == Some(400) && self.collection.drop_optional_selector() {
                continue;
            }
            // A server that has fallen behind our version says so with 504, not 410. One that is
            // only unwell is not helped by a fleet's lists.
            let is_unwell = matches!(failure.code, Some(502 | 503));
            if matches!(failure.kind, ApiFailure::Gone | ApiFailure::Server) && !is_unwell {
                self.version = None;
            }
            self.shared.lose(T::PLURAL, failure);
            if started.elapsed() > PAGE_TIME + LAST_RETRY {
                retry = FIRST_RETRY;
            }
            sleep(jitter(retry)).await;
            retry = (retry * 2).min(LAST_RETRY);
        }
    }

    async fn follow(&mut self) -> Result<Infallible, Failure> {
        let mut asked = self.shared.asked.subscribe();
        let mut as_of = self.catch_up().await?;
        loop {
            // Only once the watch is open: the right to list is not the right to watch.
            let watch = self.watch(jitter(WATCH_TIME)).await?;
            self.shared.mark_current(T::PLURAL, as_of);
            self.answered = as_of;

            let proof_due = async {
                let _ = asked.wait_for(|&asked| asked >= as_of).await;
                sleep_until((as_of + PROOF_GAP).into()).await;
            };
            let needs_proof = tokio::select! {
                () = proof_due => true,
                is_silent = self.read_to_end(watch) => is_silent?,
            };
            if needs_proof {
                as_of = self.catch_up().await?;
            }
        }
    }

    /// Returns whether the server has fallen silent, rather than ended the watch.
    async fn read_to_end(&mut self, mut watch: Changes) -> Result<bool, Failure> {
        let opened = Instant::now();
        loop {
            let Ok(more) = timeout(MAX_SILENCE, self.step(&mut watch)).await else {
                // While the server sends other kinds, this one is only quiet.
                let is_silent = locked(&self.shared.heard).elapsed() >= MAX_SILENCE;
                if is_silent || opened.elapsed() > WATCH_TIME {
                    return Ok(true);
                }
                continue;
            };
            if !more? {
                sleep_until((opened + FIRST_RETRY).into()).await;
                return Ok(false);
            }
        }
    }

    /// Returns a moment before which the cache holds every change that the API accepted.
    async fn catch_up(&mut self) -> Result<Instant, Failure> {
        if self.version.is_none() {
            delay_list(self.shared.list_delay, &self.shared.asked, self.answered).await;
            sleep_until(self.next_list.into()).await;
            let began = Instant::now();
            self.list(began).await?;
            if !self.is_cached_list_in_doubt {
                return Ok(began);
            }
        }
        let as_of = Instant::now();
        if T::NEEDS_PROOF {
            timeout(PROOF_TIME, self.prove()).await.map_err(|_| Failure::timeout())??;
        }
        self.is_cached_list_in_doubt = false;
        Ok(as_of)
    }

    async fn list(&mut self, began: Instant) -> Result<(), Failure> {
        // A watch cache that is too far behind etcd, or ahead of a restored one, would give the
        // same useless list again.
        if !self.is_cached_list_in_doubt && !self.needs_pages {
            self.needs_pages = !self.list_cached().await?;
            self.put_off_next_list(began);
            if !self.needs_pages {
                self.is_cached_list_in_doubt = !self.collection.has_consistent_cache();
                return Ok(());
            }
        }
        self.list_consistent(began).await?;
        self.is_cached_list_in_doubt = false;
        Ok(())
    }

    /// Called after each answer, so that a list that keeps failing at its last page rests too.
    fn put_off_next_list(&mut self, began: Instant) {
        self.next_list = began + MAX_LIST_REST.min(began.elapsed() * LIST_REST_PER_WORK);
    }

    /// False if the objects are too many for one answer. The watch cache does not page.
    async fn list_cached(&mut self) -> Result<bool, Failure> {
        let request = self.collection.cached()?;
        let answer = self.shared.api.list_unpaged::<T>(request, T::SCHEMA, PAGE_TIME).await;
        // Over a slow link only pages arrive in time.
        self.is_cached_list_in_doubt =
            matches!(answer, Err(Failure { kind: ApiFailure::Timeout, .. }));
        let Some(list) = answer? else { return Ok(false) };
        self.shared.edit(|cache| {
            T::clear(cache);
            list.items.into_iter().for_each(|item| item.put(cache));
        });
        self.version = Some(list.metadata.resource_version);
        Ok(true)
    }

    async fn list_consistent(&mut self, began: Instant) -> Result<(), Failure> {
        self.shared.edit(T::clear);
        let mut next_page = String::new();
        loop {
            let request = self.collection.page(PAGE, &next_page)?;
            let page: Page<T> = self.shared.api.page(request, T::SCHEMA, PAGE_TIME).await?;
            self.shared.edit(|cache| page.items.into_iter().for_each(|item| item.put(cache)));
            self.put_off_next_list(began);
            next_page = page.metadata.next_page;
            if next_page.is_empty() {
                self.version = Some(page.metadata.resource_version);
                return Ok(());
            }
        }
    }

    /// Returns once the cache holds every change that the API accepted before the call.
    async fn prove(&mut self) -> Result<(), Failure> {
        let page: Page<IgnoredAny> =
            self.shared.api.list(self.collection.probe()?, PROOF_TIME).await?;
        let newest = number(Some(&page.metadata.resource_version));
        let versions = |feed: &Self| number(feed.version.as_deref()).zip(newest);
        if versions(self).is_some_and(|(ours, newest)| ours > newest) {
            let detail = "its versions went backwards, as after a restore of etcd";
            return Err(Failure::said(ApiFailure::Gone, detail));
        }
        let reached = |feed: &Self| versions(feed).is_some_and(|(ours, newest)| ours >= newest);
        while !reached(self) {
            let mut watch = self.watch(Duration::from_secs(1)).await?;
            let mut heard = Instant::now();
            while !reached(self) && self.step(&mut watch).await? {
                heard = Instant::now();
            }
            if reached(self) || heard.elapsed() >= DRY {
                break;
            }
            sleep(DRY / 5).await;
        }
        Ok(())
    }

    async fn watch(&self, length: Duration) -> Result<Changes, Failure> {
        let request = self.collection.watch(self.version.as_deref().unwrap_or_default(), length)?;
        self.shared.api.watch(request, PROOF_TIME).await
    }

    /// Applies the next event of a watch. False at its clean end.
    async fn step(&mut self, watch: &mut Changes) -> Result<bool, Failure> {
        let Some(change) = watch.next::<T>(T::SCHEMA).await? else { return Ok(false) };
        *locked(&self.shared.heard) = Instant::now();
        self.version = Some(match &change {
            Change::Put(it) | Change::Removed(it) => it.metadata().resource_version.clone(),
            Change::Bookmark(metadata) => metadata.resource_version.clone(),
            Change::Failed(error) => return Err(error.clone().into()),
        });
        match change {
            Change::Put(object) => self.shared.edit(|cache| object.put(cache)),
            Change::Removed(object) => self.shared.edit(|cache| object.remove(cache)),
            Change::Bookmark(_) | Change::Failed(_) => {}
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unanswered_request_for_a_proof_cuts_the_delay_short() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(async {
            let answered = Instant::now();
            let asked = watch::Sender::new(answered);
            let delay = || delay_list(Duration::from_secs(3600), &asked, answered);
            let mut running = std::pin::pin!(delay());
            assert!(timeout(Duration::from_millis(20), &mut running).await.is_err());
            asked.send_replace(Instant::now());
            assert!(timeout(PROOF_TIME, running).await.is_ok(), "asked during the delay");
            assert!(timeout(PROOF_TIME, delay()).await.is_ok(), "asked before the delay");
        });
    }
}
