//! Tells from the folders around each image which part and which class it would belong to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::names::Name;
use super::walk::text;
use crate::Error;
use crate::error::excerpt;
use crate::role::Role;

const IMAGE_WORDS: [&str; 2] = ["images", "imgs"];
/// Beside a folder of images, these hold what was drawn on them.
const MASK_WORDS: [&str; 5] = ["mask", "masks", "label", "labels", "annotations"];
const NEGATIONS: [&str; 4] = ["in", "no", "non", "not"];

#[derive(Clone)]
pub(super) struct Place {
    pub role: Option<Role>,
    /// The folder or file that gave the role, or else the one that gave the class. With the root.
    pub origin: Rc<Path>,
    pub class: Option<Rc<str>>,
}

impl Place {
    pub fn mark(&mut self, role: Role, origin: &Rc<Path>) {
        if Some(role) > self.role {
            (self.role, self.origin) = (Some(role), Rc::clone(origin));
        }
    }
}

pub(super) struct Places {
    /// One for each image.
    pub all: Vec<Place>,
    /// The folder that holds a training part with classes of its own, if there is one.
    pub home_of_train: Option<PathBuf>,
    /// Why the folders cannot be trusted for classes.
    pub doubt: Option<Error>,
}

#[derive(Default)]
struct Folder {
    /// The numbers of the images that are directly in it.
    loose: Vec<usize>,
    /// How many it holds at any depth.
    len: usize,
    children: BTreeMap<String, Folder>,
}

impl Folder {
    /// Whether most of its images are in folders of their own.
    fn is_nested(&self) -> bool {
        2 * self.loose.len() < self.len
    }

    /// The role of each child that is a part of the data set. Those in `classes` are none.
    fn roles(&self, classes: &BTreeSet<&str>, is_part: bool) -> Vec<Option<Role>> {
        let names: Vec<_> = self.children.keys().map(|name| Name::new(name)).collect();
        let children = || self.children.iter().zip(&names);
        let lower: BTreeSet<_> =
            self.children.keys().map(|it| it.to_lowercase().replace(['_', '-', ' '], "")).collect();
        let has_images = IMAGE_WORDS.iter().any(|&it| lower.contains(it));
        // Among a part's classes, `valid` or `test` is one more, unless it holds classes itself.
        let holds_classes = is_part
            && names.iter().any(|name| name.role.is_none() && !name.is_generic())
            && names.iter().all(|name| name.plain_role() != Some(Role::Train));

        let plain = children().map(|((key, child), name)| {
            let key_lower = key.to_lowercase();
            let has_opposite =
                || NEGATIONS.iter().any(|it| lower.contains(&format!("{it}{key_lower}")));
            if has_images && MASK_WORDS.contains(&key_lower.as_str()) {
                return Some(Role::Unlabelled);
            }
            let is_among_classes = classes.contains(key.as_str())
                || holds_classes && Role::of_word(&key_lower).is_some_and(Role::is_validation);
            let is_class = || has_opposite() || (is_among_classes && !child.is_nested());
            name.plain_role().filter(|_| !is_class())
        });
        let mut roles: Vec<_> = plain.collect();

        // A longer name needs more evidence, as `bullet_train` and `test_tube` are classes.
        let parts = || self.children.values().zip(&roles).filter(|(_, role)| role.is_some());
        let in_parts: BTreeSet<_> = parts().flat_map(|(part, _)| part.children.keys()).collect();
        let plain_roles: BTreeSet<_> = roles.iter().copied().collect();
        let mut by_subject = BTreeMap::<_, BTreeSet<_>>::new();
        for name in names.iter().filter(|name| name.role.is_some()) {
            by_subject.entry(name.subject()).or_default().insert(name.role);
        }
        for (((own, child), name), role) in children().zip(&mut roles) {
            let is_class = |key: &String| {
                key != own && (in_parts.contains(key) || self.children.contains_key(key))
            };
            if name.role.is_some()
                && name.plain_role().is_none()
                && (by_subject[&name.subject()].len() > 1 || child.children.keys().any(is_class))
            {
                // Beside `train`, `train_masks` or `train_small` is made from it.
                let is_derived = plain_roles.contains(&name.role);
                *role = if is_derived { Some(Role::Unlabelled) } else { name.role };
            }
        }

        // A train is also a vehicle, and training an activity.
        let others: BTreeSet<_> =
            self.children.keys().zip(&roles).filter(|it| it.1.is_none()).map(|it| it.0).collect();
        let validation = self.children.values().zip(&roles);
        let validation: Vec<_> =
            validation.filter(|it| it.1.is_some_and(Role::is_validation)).map(|it| it.0).collect();
        for (((key, _), name), role) in children().zip(&mut roles) {
            let has_as_class = |part: &&Folder| {
                part.children
                    .keys()
                    .any(|it| others.contains(it) || (it == key && !others.is_empty()))
            };
            if *role == Some(Role::Train)
                && name.words.is_empty()
                && key.chars().all(char::is_alphabetic)
                && !others.is_empty()
                && (validation.is_empty() || validation.iter().any(has_as_class))
            {
                *role = None;
            }
        }
        roles
    }
}

impl Places {
    /// The paths of `images` are relative to `root`.
    pub fn new(root: &Path, images: &[PathBuf]) -> Self {
        let mut top = Folder::default();
        for (number, image) in images.iter().enumerate() {
            let mut folder = &mut top;
            for name in image.parent().into_iter().flatten() {
                folder.len += 1;
                folder = folder.children.entry(text(name)).or_default();
            }
            folder.len += 1;
            folder.loose.push(number);
        }
        let place = Place { role: None, origin: root.into(), class: None };
        let mut places =
            Self { all: vec![place.clone(); images.len()], home_of_train: None, doubt: None };
        places.visit(&top, root, &place, &BTreeSet::new());
        places
    }

    fn visit(&mut self, folder: &Folder, path: &Path, place: &Place, classes: &BTreeSet<&str>) {
        folder.loose.iter().for_each(|&image| self.all[image] = place.clone());
        let is_named = || {
            let name = text(path.file_name().unwrap_or_default()).to_lowercase();
            Role::of_word(&name).is_some()
        };
        let is_part = place.class.is_none() && (place.role.is_some() || is_named());
        let roles = folder.roles(classes, is_part);
        let children = || folder.children.iter().zip(roles.iter().copied());
        let (parts, others): (Vec<_>, Vec<_>) = children().partition(|(_, role)| role.is_some());
        let others: Vec<_> = others.into_iter().map(|(child, _)| child).collect();

        // What a part shares with another, or with the classes beside it, is a class of any name.
        let mut seen: BTreeSet<_> = others.iter().map(|&(name, _)| name).collect();
        let mut shared = classes.clone();
        for name in parts.iter().flat_map(|((_, part), _)| part.children.keys()) {
            if !seen.insert(name) && Name::new(name).role.is_some() {
                shared.insert(name);
            }
        }
        let gives_classes = place.class.is_none() && !are_containers(path, &others, place);
        if gives_classes && place.role.is_none() {
            self.doubt = self.doubt.take().or_else(|| doubt(path, &others));
        }

        for ((name, child), role) in children() {
            let (path_of_child, mut inner) = (Rc::<Path>::from(path.join(name)), place.clone());
            match role {
                Some(role) => {
                    inner.mark(role, &path_of_child);
                    if child.is_nested() {
                        inner.class = None;
                        if place.role.is_none() && role == Role::Train {
                            self.find_train_in(path);
                        }
                    }
                }
                None if gives_classes => {
                    inner.class = Some(name.as_str().into());
                    if inner.role.is_none() {
                        inner.origin = Rc::clone(&path_of_child);
                    }
                }
                None => {}
            }
            self.visit(
                child,
                &path_of_child,
                &inner,
                if role.is_some() { &shared } else { classes },
            );
        }
    }

    fn find_train_in(&mut self, folder: &Path) {
        let first = self.home_of_train.get_or_insert_with(|| folder.to_owned());
        if first.as_path() != folder {
            let cause = format!(
                "it has a training part, and so has {}; name the folder of one data set",
                first.display()
            );
            self.doubt = Some(Error::file(folder, cause));
        }
    }
}

/// Whether these folders only hold the classes, or hold images that have none.
fn are_containers(parent: &Path, folders: &[(&String, &Folder)], place: &Place) -> bool {
    match folders {
        // Unpacking an archive often adds a folder around everything.
        [(name, only)] => {
            // But a validation part may well have just one of the classes.
            let may_be_class = place.role.is_some_and(Role::is_validation)
                && only.children.len() == 1
                && !Name::new(name).is_generic()
                && !parent.ends_with(name);
            only.is_nested() && !may_be_class
        }
        _ => folders.iter().all(|(key, folder)| {
            let name = Name::new(key);
            let is_piece = name.has_any(&IMAGE_WORDS) || name.has_any(&["fold", "split", "shard"]);
            name.is_generic() && key.contains(char::is_numeric) && (is_piece || folder.is_nested())
        }),
    }
}

/// Why these folders, which are in no part, may not be classes.
fn doubt<'a>(path: &Path, folders: &[(&'a String, &'a Folder)]) -> Option<Error> {
    let could_be_part = |(name, folder): &&(&String, &Folder)| {
        Name::new(name).plain_role() == Some(Role::Train) && folder.is_nested()
    };
    if let Some((name, _)) = folders.iter().find(could_be_part) {
        let cause = format!(
            "`{name}` could be a class or a part of the data set. If it is a class, rename it; if \
             not, name that folder itself, or add `train` and `val`"
        );
        return Some(Error::file(path, cause));
    }
    let inside = |folder: &'a Folder| {
        let names = folder.children.keys();
        Vec::from_iter(names.filter(|name| Name::new(name).role.is_none()))
    };
    let inner = inside(folders.get(1)?.1);
    (inner.len() > 1 && folders.iter().all(|(_, folder)| inside(folder) == inner)).then(|| {
        let names: Vec<_> = folders.iter().map(|(name, _)| name).collect();
        let cause = format!(
            "{} each hold {}, so they could be classes or parts of the data set. If they are parts, \
             name them `train` and `val`; if classes, move them into a folder named `train`",
            excerpt(&names),
            excerpt(&inner)
        );
        Error::file(path, cause)
    })
}
