//! What tells rules apart when their text has a placeholder for something that is not understood.

use crate::model::object::Item;

/// The last word of such a rule. It is the same on every node and after a restore.
pub fn hash(item: &Item) -> String {
    format!("[#{:08x}]", item.hash >> 32)
}
