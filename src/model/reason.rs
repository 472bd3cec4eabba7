//! Why the guard followed, undid or held back a write. Each reason is one entry of docs/safety.md.

use super::key::{Key, labelled};

/// One ruling of the guard, on one or more objects.
#[derive(Clone, Debug)]
pub struct Decision {
    pub reason: Reason,
    /// The first of the objects, and their number.
    pub key: Key,
    pub objects: usize,
}

/// Declares each reason with its label and the sentence that the debug log gives for it.
macro_rules! reasons {
    ($($variant:ident = $label:literal: $text:literal,)+) => {
        labelled! {
            /// The rule behind a decision.
            Reason { $(#[doc = $text] $variant = $label,)+ }
        }

        impl Reason {
            pub fn explanation(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }
    };
}

reasons! {
    OwnerWrote = "owner-wrote": "followed: its owner wrote it",
    ForeignWrite = "foreign-write": "drift: a program other than its owner wrote it",
    NotTheOwners = "not-the-owners": "left alone: it only has a name like an owner's",
    Reencoded = "reencoded": "followed: the rules mean the same as before",
    Teardown = "teardown": "followed: its owner has gone, and someone removed it",
    RestoreWithdrawn = "restore-withdrawn": "removed again: its owner did not come back to it",
    BackendLeft = "backend-left": "no longer guarded: its owner now uses another back end",
    BrokenState = "broken-state": "followed: what was expected left Services broken",
    Wiped = "wiped": "drift: a wipe took it along, and its owner is restore-only",
    TargetedEdit = "targeted-edit": "followed: it was no wipe, and its owner is restore-only",
    OwnerGone = "owner-gone": "not restored: its owner does not run, or is back after a long absence",
    PodGone = "pod-gone": "no longer expected: its pod has gone",
    Accepted = "accepted": "followed: an operator accepted it",
    AcceptUndone = "accept-undone": "drift again: an operator took the accept back",

    WaitedForWriter = "waited-for-writer": "the repair waits until the writer has finished",
    SameOperation = "same-operation": "part of the incident that this writer has already opened",
    Conflict = "conflict": "planned again: someone wrote between the plan and the repair",
    MergedIntoDamage = "merged-into-damage": "its owner wrote to it while it was damaged; both are merged",
    DroppedByOwner = "dropped-by-owner": "not restored: its owner's last sync has no use for it",
    DuplicateJump = "duplicate-jump": "its owner added a jump that nfmend had restored; one is kept",
    ForeignRuleReturned = "foreign-rule-returned": "the jump moves behind a rule that used to precede it",
    Refused = "refused": "the kernel refused its repair, which is tried again later",
    StaleEndpoints = "stale-endpoints": "restored without endpoints that the API no longer lists",
    SyncListedTheGap = "sync-listed-the-gap": "resync: a full sync may have listed it before the repair",

    EditedInPlace = "edited-in-place": "drift: one rule was edited, and its owner rewrites whole chains",
    ChangedWithoutSync = "changed-without-sync": "drift: its table changed, but its owner did not sync",
    StaticObjectChanged = "static-object-changed": "drift: its owner never removes or alters this",
    JumpChanged = "jump-changed": "drift: a running owner never removes its jumps",
    StrayObject = "stray-object": "drift: a renamed chain, or a new base chain or unused set",
    LostWhileNeeded = "lost-while-needed": "drift: it was emptied or deleted while in use, or by a wipe",
    CouldBeOwner = "could-be-owner": "followed: the writer is unknown, and its owner could have done it",
    ContradictedByApi = "contradicted-by-api": "undone: the API shows that this write broke a Service",
    MayHideEdits = "may-hide-edits": "followed, with a resync: missed commits may hide someone's edits",
    NoUnseenSync = "no-unseen-sync": "safe to repair: its owner cannot have synced unseen",
    MaybeStale = "maybe-stale": "not replayed as it is: its owner may have synced unseen",
    MaybeEmptiedBySync = "maybe-emptied-by-sync": "followed, with a resync: a sync may have emptied it",
}
