//! Counts by key, in a map that holds no zeros.

use std::collections::BTreeMap;

pub(crate) fn add_one<Key: Ord + Clone>(counts: &mut BTreeMap<Key, usize>, key: &Key) {
    match counts.get_mut(key) {
        Some(count) => *count += 1,
        None => {
            counts.insert(key.clone(), 1);
        }
    }
}

pub(crate) fn remove_one<Key: Ord>(counts: &mut BTreeMap<Key, usize>, key: &Key) {
    match counts.get_mut(key) {
        Some(count @ 2..) => *count -= 1,
        _ => {
            counts.remove(key);
        }
    }
}
