//! Gives each image of a folder its part and its class, from the folders and from any tables.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::listing::{Listed, Listing, Table, may_list, merge_labels};
use super::lookup::Lookup;
use super::names::Name;
use super::places::{Place, Places};
use super::walk::text;
use crate::error::excerpt;
use crate::role::Role;
use crate::tables::note_lookalikes;
use crate::{Error, Result, Skipped};

/// Each class's images, by its name. Paths are relative to the root.
pub(super) type Groups = BTreeMap<String, Vec<PathBuf>>;

/// Files that are named like `test.jpg` are strays, not a part, if they are rarer than one in this.
const STRAY_RARITY: usize = 20;
/// If a table gives this many validation images all one label, that only stands in for theirs.
const PLACEHOLDER_ROWS: usize = 10;

#[derive(Default)]
pub(super) struct Layout {
    pub train: Groups,
    pub validation: Groups,
    pub skipped: Vec<Skipped>,
    pub notes: Vec<String>,
}

struct Builder<'a> {
    root: &'a Path,
    images: &'a [PathBuf],
    places: Places,
    layout: Layout,
}

impl Layout {
    /// That of all `images`, with the help of those `tables` that name them.
    pub fn of_folder(root: &Path, images: &[PathBuf], tables: &[PathBuf]) -> Result<Self> {
        let mut builder = Builder::new(root, images);
        let lookup = Lookup::new(if tables.is_empty() { &[] } else { images });
        let mut listings = Vec::new();
        for table in tables {
            let stem = text(table.file_stem().unwrap_or_default());
            if stem.contains(char::is_numeric) && !lookup.find(&stem).is_empty() {
                // It describes the image of that name.
                continue;
            }
            let read = Table::open(root, table).and_then(|it| match it.holds_answers() {
                true => Ok(None),
                false => it.read(&lookup, &builder.places.all),
            });
            match read {
                Ok(listing) => listings.extend(listing),
                Err(cause) if Table::is_needed(table) => {
                    return Err(Error::file(root.join(table), cause));
                }
                Err(cause) => builder.layout.skipped.push(Skipped::new(root.join(table), cause)),
            }
        }
        builder.finish(Vec::from_iter(0..images.len()), &listings, &lookup)
    }

    /// That of the `images` that `table` names. `None` if it names none.
    pub fn of_table(root: &Path, images: &[PathBuf], table: Table) -> Result<Option<Self>> {
        let (builder, lookup, path) =
            (Builder::new(root, images), Lookup::new(images), table.path());
        let listing = table.read(&lookup, &builder.places.all);
        let Some(mut listing) = listing.map_err(|cause| Error::file(path, cause))? else {
            return Ok(None);
        };
        listing.is_declared = true;
        let named = BTreeSet::from_iter(listing.rows.iter().map(|row| row.image));
        builder.finish(Vec::from_iter(named), &[listing], &lookup).map(Some)
    }
}

impl<'a> Builder<'a> {
    fn new(root: &'a Path, images: &'a [PathBuf]) -> Self {
        Self { root, images, places: Places::new(root, images), layout: Layout::default() }
    }

    fn finish(
        mut self,
        used: Vec<usize>,
        listings: &[Listing],
        lookup: &Lookup<'_>,
    ) -> Result<Layout> {
        for listing in listings {
            self.layout.skipped.extend(listing.missing.clone());
            for (image, role) in listing.rows.iter().filter_map(|it| Some((it.image, it.role?))) {
                self.places.all[image].mark(role, &listing.path);
            }
        }
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for image in self.mark_by_file_name(used) {
            parts
                .entry(self.places.all[image].role.unwrap_or(Role::Train))
                .or_default()
                .push(image);
        }
        let unlabelled = parts.remove(&Role::Unlabelled).unwrap_or_default();
        self.skip_origins(&unlabelled, "by its name it is neither for training nor for validation");
        let train = parts.remove(&Role::Train).unwrap_or_default();

        let listed = merge_labels(&labelled(listings)?, lookup)?;
        let has_labels =
            |image: &usize| listed.contains_key(image) || self.places.all[*image].class.is_some();
        let leading = parts.values().find(|_| !train.iter().any(has_labels)).unwrap_or(&train);
        let by_table = self.prefers_table(leading, &listed, listings)?;
        if !by_table && let Some(doubt) = self.places.doubt.take() {
            return Err(doubt);
        }

        self.add_train(&train, by_table.then_some(&listed))?;
        for part in parts.values() {
            self.add_validation(part, &listed, by_table)?;
        }
        if self.layout.train.is_empty() && self.layout.validation.is_empty() {
            let first = train.iter().chain(parts.values().flatten()).chain(&unlabelled).next();
            return Err(self.no_class(first.copied()));
        }
        if by_table {
            let classes = Vec::from_iter(self.layout.train.keys().cloned());
            self.layout.notes.extend(note_lookalikes(&classes));
        }
        Ok(self.layout)
    }

    /// Gives a role to files such as `val_12.png` that have none yet, and leaves out stray ones.
    fn mark_by_file_name(&mut self, mut used: Vec<usize>) -> Vec<usize> {
        let role_of = |&image: &usize| {
            let Place { role: None, class, .. } = &self.places.all[image] else { return None };
            let role = Name::new(&text(self.images[image].file_stem()?)).plain_role()?;
            // Files are often named after their class.
            (class.as_deref().and_then(|it| Name::new(it).role) != Some(role))
                .then_some((image, role))
        };
        let named: Vec<_> = used.iter().filter_map(role_of).collect();
        let has_train = named.iter().any(|&(_, role)| role == Role::Train);
        let held: Vec<_> = named.into_iter().filter(|(_, role)| role.is_validation()).collect();
        if held.len() == used.len() {
            return used;
        }
        let are_strays = !has_train && (held.len() < 2 || held.len() * STRAY_RARITY < used.len());
        for &(image, role) in &held {
            let path = self.root.join(&self.images[image]);
            if are_strays {
                let reason = "it is named as a validation image, so it is not trained on";
                self.layout.skipped.push(Skipped::new(path, reason));
            } else {
                self.places.all[image].mark(role, &path.into());
            }
        }
        if are_strays {
            used.retain(|image| held.binary_search_by_key(image, |&(image, _)| image).is_err());
        }
        used
    }

    /// Whether the labels of `part` are those of the tables rather than the folders' names.
    fn prefers_table(
        &mut self,
        part: &[usize],
        listed: &Listed<'_>,
        listings: &[Listing],
    ) -> Result<bool> {
        let class = |image: &usize| self.places.all[*image].class.as_deref();
        let classes: HashSet<_> = part.iter().filter_map(class).collect();
        let has_classes = classes.len() > 1;
        let rows: Vec<_> =
            part.iter().filter_map(|it| Some((class(it), listed.get(it)?))).collect();
        let is_used = |it: &&Listing| rows.iter().any(|(_, row)| row.1.path == it.path);
        let mut largest_first = Vec::from_iter(listings);
        largest_first.sort_by_key(|it| Reverse(it.rows.len()));
        let Some(table) = largest_first.into_iter().find(is_used) else {
            for listing in listings {
                let Some(Err(cause)) = &listing.labels else { continue };
                if classes.iter().all(|class| Name::new(class).is_generic()) {
                    return Err(Error::file(&listing.path, cause));
                }
                let path = listing.path.display();
                self.layout.notes.push(format!("the classes are the folders; in {path}, {cause}"));
            }
            return Ok(false);
        };
        let Some(Ok(labels)) = &table.labels else { unreachable!("only labels are listed") };
        let (path, source) = (table.path.display(), &labels.source);
        if !has_classes || (table.is_declared && 2 * rows.len() >= part.len()) {
            self.layout.notes.push(format!("the labels are those in {source} of {path}"));
            return Ok(true);
        }
        let mut label_of = HashMap::new();
        if rows.iter().all(|&(class, row)| *label_of.entry(class).or_insert(row.0) == row.0) {
            return Ok(false);
        }
        if table.is_declared {
            let cause = format!(
                "it labels only {} of {} images, and otherwise than their folders do; name it as \
                 the data set to use its labels, or move it away to use the folders",
                rows.len(),
                part.len()
            );
            return Err(Error::file(&table.path, cause));
        }
        self.layout.notes.push(format!(
            "the classes are the folders; to use {source} of {path} instead, name it `label`"
        ));
        Ok(false)
    }

    fn add_train(&mut self, part: &[usize], listed: Option<&Listed<'_>>) -> Result<()> {
        let places = &self.places;
        let is_outside = |image: &usize| {
            let Place { role, class, .. } = &places.all[*image];
            listed.is_none() && places.home_of_train.is_some() && role.is_none() && class.is_some()
        };
        let (outside, inside): (Vec<usize>, Vec<usize>) =
            part.iter().copied().partition(is_outside);
        let (groups, unlabelled) = self.group(&inside, listed);
        let marked = |images: &[usize]| {
            Vec::from_iter(images.iter().copied().filter(|&it| self.places.all[it].role.is_some()))
        };
        if let all @ [first, ..] = &marked(&inside)[..]
            && marked(&unlabelled).len() == all.len()
        {
            return Err(self.no_class(Some(*first)));
        }
        self.layout.train = groups;
        self.skip_unlabelled(&unlabelled, listed.is_some());
        self.skip_origins(&outside, "it is beside the training part, and no validation part");
        Ok(())
    }

    /// Takes `part` for validation, if it is the first that has the training part's classes.
    fn add_validation(
        &mut self,
        part: &[usize],
        listed: &Listed<'_>,
        by_table: bool,
    ) -> Result<()> {
        let train = &self.layout.train;
        let is_known = |class: &String| train.is_empty() || train.contains_key(class);
        let mut ways =
            if by_table { [Some(listed), None] } else { [None, Some(listed)] }.into_iter();
        let found = ways.find_map(|way| {
            let (groups, unlabelled) = self.group(part, way);
            let is_placeholder = way.is_some()
                && train.len() > 1
                && matches!(&Vec::from_iter(groups.values())[..], [all] if all.len() >= PLACEHOLDER_ROWS);
            (groups.keys().any(is_known) && !is_placeholder).then_some((groups, unlabelled, way.is_some()))
        });
        let origin = Rc::clone(&self.places.all[part[0]].origin);
        match found {
            // Competitions ship their test images without labels.
            None => self.skip_origins(
                part,
                "it is named as a validation part, so it is not trained on, but its images are \
                 not labelled with the training classes. If it is a class, move all classes into \
                 a folder named `train`",
            ),
            Some(_) if !self.layout.validation.is_empty() => self.layout.notes.push(format!(
                "{} is a second validation part, and is neither trained nor validated on",
                origin.display()
            )),
            Some((groups, unlabelled, by_table)) => {
                let unknown: Vec<_> = groups.keys().filter(|class| !is_known(class)).collect();
                if !unknown.is_empty() {
                    let cause = format!(
                        "it has classes with no training images: {}. Rename or remove those",
                        excerpt(&unknown)
                    );
                    return Err(Error::file(origin, cause));
                }
                self.layout.validation = groups;
                self.skip_unlabelled(&unlabelled, by_table);
            }
        }
        Ok(())
    }

    /// The images by their `listed` labels or else by their folders, and those that have neither.
    fn group(&self, part: &[usize], listed: Option<&Listed<'_>>) -> (Groups, Vec<usize>) {
        let (mut groups, mut unlabelled) = (Groups::new(), Vec::new());
        for &image in part {
            let class = match listed {
                Some(listed) => listed.get(&image).map(|&(label, ..)| label),
                None => self.places.all[image].class.as_deref(),
            };
            match class {
                Some(class) => {
                    groups.entry(class.into()).or_default().push(self.images[image].clone())
                }
                None => unlabelled.push(image),
            }
        }
        (groups, unlabelled)
    }

    fn skip_unlabelled(&mut self, images: &[usize], by_table: bool) {
        let mut paths = images.iter().map(|&image| self.root.join(&self.images[image]));
        if !by_table {
            self.layout
                .skipped
                .extend(paths.map(|it| Skipped::new(it, "it is not in a class's folder")));
        } else if let Some(first) = paths.next() {
            let reason = match paths.len() {
                0 => "no table gives it a label".to_owned(),
                more => format!("no table gives it a label, nor {more} more images"),
            };
            self.layout.skipped.push(Skipped::new(first, reason));
        }
    }

    /// Names the folders or tables of `images`. Where files are their own origins, the first.
    fn skip_origins(&mut self, images: &[usize], reason: &str) {
        const SHOWN: usize = 8;
        let origins =
            BTreeSet::from_iter(images.iter().map(|&image| &*self.places.all[image].origin));
        let more = origins.len().saturating_sub(SHOWN);
        self.layout
            .skipped
            .extend(origins.into_iter().take(SHOWN).map(|it| Skipped::new(it, reason)));
        if let Some(last) = self.layout.skipped.last_mut().filter(|_| more > 0) {
            last.reason += &format!("; so it is with {more} more");
        }
    }

    fn no_class(&self, image: Option<usize>) -> Error {
        let mut cause = "its images are in no class; put them in one subfolder for each class, or \
                         beside them a .csv file with their names and a column `label`"
            .to_owned();
        if let Some(first) = self.layout.skipped.iter().find(|it| may_list(&it.path)) {
            cause += &format!(" ({first})");
        }
        Error::file(image.map_or(self.root, |image| &self.places.all[image].origin), cause)
    }
}

/// The tables whose labels count. One that declares them puts aside those that do not.
fn labelled(listings: &[Listing]) -> Result<Vec<&Listing>> {
    let mut found = Vec::new();
    for listing in listings {
        match &listing.labels {
            Some(Ok(_)) => found.push(listing),
            Some(Err(cause)) if listing.is_declared => {
                return Err(Error::file(&listing.path, cause));
            }
            _ => {}
        }
    }
    if found.iter().any(|it| it.is_declared) {
        found.retain(|it| it.is_declared);
    }
    Ok(found)
}
