//! What a column's name says of its values.

/// Words that make an id of whatever they follow.
const IDS: &str = "id guid uid uuid identifier";
/// Those who often have several rows each.
const PEOPLE: &str = "participant patient respondent subject";
/// What else a row may stand for.
const THINGS: &str = "account case client customer employee entry file image instance invoice \
                      item line listing loan member obs object observation order passenger person \
                      policy product record row sample specimen student ticket transaction user";
/// Words for the number of such a thing. pandas and R give the last three to an index.
const NUMBERINGS: &str = "code counter idx index key name no nr num number s seq serial sl sno sr \
                          rowname rownames unnamed";
const MEASURES: &str = "age amount count cost date day depth distance dose duration epoch \
                        frequency height hour length mass minute month period position pressure \
                        price quantity quarter second size speed step temp temperature time \
                        timestamp total voltage volume wavelength week weight width year yr";
/// The letters of a formula, which may hold a quantity or a class.
const VARIABLES: &str = "t x y z";
const CLASSES: &str = "category class cluster code digit id kind label species type";

/// The words of a name in lower case: `PassengerId` and `passenger_id` have the same.
pub(crate) struct Name {
    words: Vec<String>,
    /// R calls an index `X`.
    is_capital_x: bool,
}

impl Name {
    pub fn new(name: &str) -> Self {
        let (letters, mut spaced) = (Vec::from_iter(name.chars()), String::new());
        for (at, &letter) in letters.iter().enumerate() {
            let follows_lower = at > 0 && letters[at - 1].is_lowercase();
            let leads_lower = letters.get(at + 1).is_some_and(|next| next.is_lowercase());
            if letter.is_uppercase() && (follows_lower || leads_lower) {
                spaced.push(' ');
            }
            spaced.push(if letter.is_alphabetic() { letter } else { ' ' });
        }
        let words = spaced.split_whitespace().map(str::to_lowercase).collect();
        Self { words, is_capital_x: name == "X" }
    }

    /// As `Id`, `store_id`, `userid` or `patient`, whose values are ids even if they recur.
    pub fn is_of_an_id(&self) -> bool {
        let is_compound = |word: &str| {
            word.strip_suffix("id").is_some_and(|stem| lists(PEOPLE, stem) || lists(THINGS, stem))
        };
        self.words.iter().any(|word| lists(IDS, word) || is_compound(word))
            || matches!(&self.words[..], [word] if lists(PEOPLE, word))
    }

    /// As `index`, `No.` or `Sample code number`, but not `heat_index` or `number_of_rooms`.
    pub fn is_of_a_numbering(&self) -> bool {
        let fits = |word: &String| [NUMBERINGS, PEOPLE, THINGS].iter().any(|it| lists(it, word));
        !self.words.is_empty() && self.words != ["s"] && self.words.iter().all(fits)
    }

    /// As `year`, `hours_studied` or `word_count`.
    pub fn is_of_a_measure(&self) -> bool {
        let fits = |word: &str| lists(MEASURES, word);
        self.words.iter().any(|word| fits(word) || word.strip_suffix('s').is_some_and(fits))
    }

    /// As `t` or `x1`.
    pub fn is_of_a_variable(&self) -> bool {
        matches!(&self.words[..], [word] if lists(VARIABLES, word)) && !self.is_capital_x
    }

    /// As `label` or `price_class`, but not `class_size`.
    pub fn is_of_a_class(&self) -> bool {
        self.words.last().is_some_and(|word| lists(CLASSES, word))
    }
}

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|it| it == word)
}
