//! Does the geometry of like layers once.
//!
//! Working out a tiling or a sharding takes time for each worker, and a deep model asks the same few questions
//! in every block. So while a program is split, equal lists of the workers' parts are one object, and the
//! answers about them are remembered.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use foldhash::fast::FixedState;

type Table<K, V> = HashMap<K, V, FixedState>;

thread_local! {
    /// A table for each type of question and answer, during [`remembering`].
    static TABLES: RefCell<Option<Table<TypeId, Box<dyn Any>>>> = const { RefCell::new(None) };
}

/// Runs `work`, which concerns one program, with a memory of its own for [`memo`].
pub(super) fn remembering<T>(work: impl FnOnce() -> T) -> T {
    struct Forget;
    impl Drop for Forget {
        fn drop(&mut self) {
            TABLES.take();
        }
    }
    let _forget = (TABLES.replace(Some(Table::default())), Forget);
    work()
}

/// The answer to a `question`, which holds all that `answer` depends on.
pub(super) fn memo<K: Hash + Eq + 'static, V: Clone + 'static>(
    question: K,
    answer: impl FnOnce() -> V,
) -> V {
    fn with_table<K: 'static, V: 'static, T>(
        look: impl FnOnce(&mut Table<K, V>) -> T,
    ) -> Option<T> {
        TABLES.with_borrow_mut(|tables| {
            let table = tables.as_mut()?.entry(TypeId::of::<(K, V)>());
            table.or_insert_with(|| Box::new(Table::<K, V>::default())).downcast_mut().map(look)
        })
    }
    with_table(|table: &mut Table<K, V>| table.get(&question).cloned()).flatten().unwrap_or_else(
        || {
            let found = answer();
            with_table(|table: &mut Table<K, V>| table.insert(question, found.clone()));
            found
        },
    )
}

/// Each worker's part of something, if it has one. It is quick to copy, hash and compare.
#[derive(Clone, Debug)]
pub(super) struct PerWorker<T> {
    parts: Arc<[Option<T>]>,
    hash: u64,
}

impl<T: Hash + Eq + Clone + 'static> FromIterator<Option<T>> for PerWorker<T> {
    fn from_iter<I: IntoIterator<Item = Option<T>>>(parts: I) -> Self {
        let parts: Arc<[_]> = parts.into_iter().collect();
        let new = Self { hash: FixedState::default().hash_one(&parts), parts };
        memo(new.clone(), || new)
    }
}

impl<T> Deref for PerWorker<T> {
    type Target = [Option<T>];

    fn deref(&self) -> &[Option<T>] {
        &self.parts
    }
}

impl<T: Eq> PartialEq for PerWorker<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.parts, &other.parts)
            || (self.hash == other.hash && self.parts == other.parts)
    }
}

impl<T: Eq> Eq for PerWorker<T> {}

impl<T> Hash for PerWorker<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.hash.hash(state);
    }
}
