//! Tables, in whatever form their text suggests.

use std::path::Path;

use shardwise::data::tables::{Dataset, Loader, Scaling, Table};
use shardwise::data::{LoaderOptions, Split};

use super::{Target, naming, texts, write};

pub const TABLE: Target = Target { name: "table", seeds: || texts(SEEDS), read };

const SEEDS: &[&str] = &[
    "a,b,y\n1.5,-2,1e3\n0.125,4,7 # odd\n3,6.5,-0.001\n",
    "\u{feff}Prices\r\n\r\n;size;\"price; net\"\r\n0;1.234,5;7\r\n1;−2,25;8,5\r\n;;\r\n",
    "# flowers\nlength\twidth\tkind\n5.1\t3.5\tiris\n4.9\t3\trosé\n4.7\t3.2\tiris\n",
    "  1  2\n  3.5  4\n  5  6\n",
    "town,ok,paid,y\n\"Le\nMans\",yes,$1.50,a\nROME,No,(2.00),b\nrome,NA,$ 12,a\n",
    "at;on;y\nr1;2019-03-23T20:21:09.5+01:00;13/2/20 8:05 PM;1\nr2;Sat, 3rd Mar 2019;1 days 02:00:00;2\n",
    "0|1|2\n0.5|1.5|1 000\n2|3|4\n",
];

fn read(bytes: &[u8], folder: &Path) -> Result<(), String> {
    let path = write(folder, "table", bytes);
    let table = Table::open(&path, None).map_err(|error| naming(&path, error))?;
    // `eval` must see in a run's own table what training saw. Only two columns can pass for one,
    // as in `1 234,5`, and then lack the target.
    match Table::open_like(&path, table.schema()) {
        Ok(again) => assert_eq!(again.fingerprint(), table.fingerprint()),
        Err(error) => assert_eq!(table.schema().inputs.len(), 1, "{error}"),
    }

    let rows = table.rows(Split::Validation).len();
    assert_eq!(table.targets().len(), rows);
    let table = table.hold_out(0);
    let mut options = LoaderOptions::train(rows, 0);
    options.threads = 0;
    for scaling in [Scaling::standardising(&table), Scaling::robust(&table, |_| 4)] {
        assert!(scaling.fits(table.schema()));
        let mut loader = Loader::new(&Dataset::new(&table, &scaling), &options).unwrap();
        assert!(loader.next_batch().unwrap().inputs.iter().all(|value| value.is_finite()));
    }
    Ok(())
}
