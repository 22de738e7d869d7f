//! FlexFlow's strategy files, in both of its protobuf layouts.

use prost::Message;

use super::rules::Rule;
use crate::split::Layer;

#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "1")]
    ops: Vec<Op>,
}

/// The older layout has the dims and the devices in fields 2 and 3. The newer has a device type
/// there, which moves them to 3 and 4.
#[derive(Message)]
struct Op {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, repeated, tag = "2")]
    second: Vec<i32>,
    #[prost(int32, repeated, tag = "3")]
    third: Vec<i32>,
    #[prost(int32, repeated, tag = "4")]
    fourth: Vec<i32>,
}

/// The first op's tag is a line feed, and its fields' tags are control characters that no text has.
pub(super) fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\n") && bytes.iter().any(|byte| matches!(byte, 0x10 | 0x12 | 0x18 | 0x1a))
}

pub(super) fn rules(bytes: &[u8], layers: &[Layer]) -> Result<Vec<Rule>, String> {
    let File { ops } = File::decode(bytes)
        .map_err(|cause| format!("it is a damaged file of FlexFlow's ({cause})"))?;
    // These have no weights and no module, so they follow what feeds them.
    let is_placed =
        |op: &Op| !["softmax", "flat", "concat"].iter().any(|kind| op.name.starts_with(kind));
    let rule = |(number, op): (usize, Op)| {
        let place = format!("op {} (`{}`)", number + 1, op.name.escape_debug());
        let (dims, devices) =
            if op.fourth.is_empty() { (op.second, op.third) } else { (op.third, op.fourth) };
        let axes: &[&str] = match dims.len() {
            4 => &["w", "h", "c", "n"],
            2 => &["c", "n"],
            count => return Err(format!("{place}: it has {count} dims, not 4 or 2")),
        };
        let layers = find(&op.name, layers).map_err(|cause| format!("{place}: {cause}"))?;
        let split =
            axes.iter().zip(dims).map(|(&axis, parts)| (axis.into(), parts.into())).collect();
        Ok(Rule {
            place,
            layers,
            split,
            workers: Some(devices.into_iter().map(i64::from).collect()),
        })
    };
    ops.into_iter().enumerate().filter(|(_, op)| is_placed(op)).map(rule).collect()
}

/// FlexFlow names a layer by its kind and its place among those, from 1.
fn find(name: &str, layers: &[Layer]) -> Result<String, String> {
    let kind = name.trim_end_matches(|it: char| it.is_ascii_digit());
    let of_kind = |kind: &str| layers.iter().filter(|layer| layer.kind == kind).collect::<Vec<_>>();
    let index = name[kind.len()..].parse::<usize>().ok().and_then(|number| number.checked_sub(1));
    index.and_then(|index| Some(of_kind(kind).get(index)?.name.clone())).ok_or_else(|| {
        let counts = ["conv", "pool", "linear"].map(|kind| (kind, of_kind(kind).len()));
        let ranges = counts
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(kind, count)| format!("{kind}1 to {kind}{count}"));
        format!("the model has no such layer, only {}", ranges.collect::<Vec<_>>().join(", "))
    })
}
