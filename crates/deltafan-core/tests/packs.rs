//! Packs: what they cost, that they come back whole, and that bad ones are refused.

use deltafan_core::pack::{Packing, Unapplied};
use deltafan_core::{BadPack, Change, Changes, Content};
use fastrand::Rng;

fn content<Value: AsRef<[u8]>>(entries: &[(&str, Value)]) -> Content {
    Content::from_changes(
        entries.iter().map(|(key, value)| Change::put(key.parse().unwrap(), value.as_ref().to_vec())),
    )
}

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Checks that the pack leads from `base` to `target`.
fn pack_bytes(base: &Content, target: &Content) -> usize {
    let pack = Changes::Packed(Packing::new(base, target).pack(&[], usize::MAX).unwrap());
    assert!(pack.apply_names(base, target.digest(), usize::MAX).unwrap() == **target);
    pack.size_bytes()
}

fn edit_bytes(old: &[u8], new: &[u8]) -> usize {
    pack_bytes(&content(&[("k", old)]), &content(&[("k", new)]))
}

/// The fault of records that should lead to `target`.
fn fault(records: &[u8], base: &Content, target: &Content, max_bytes: usize) -> Option<BadPack> {
    match Changes::Packed(zstd::encode_all(records, 1).unwrap().into()).apply_names(
        base,
        target.digest(),
        max_bytes,
    ) {
        Ok(_) => None,
        Err(Unapplied::Bad(fault)) => Some(fault),
        Err(other) => panic!("{other:?}"),
    }
}

#[test]
fn an_edit_costs_little_more_than_its_new_bytes() {
    let old = noise(1 << 20, 1);
    let fresh = noise(100, 2);
    let (front, back) = old.split_at(400_001);
    let edits = [
        ("replaced", [front, &fresh, &back[100..]].concat()),
        ("inserted", [front, &fresh, back].concat()),
        ("removed", [&front[..1000], &fresh, back].concat()),
        ("moved", [back, &fresh, front].concat()),
        ("repeated", [front, front, &fresh].concat()),
        ("prefixed", [&fresh, &old[..]].concat()),
    ];
    for (name, new) in edits {
        assert!(edit_bytes(&old, &new) < 150, "{name}: {}", edit_bytes(&old, &new));
    }
}

#[test]
fn an_edit_is_found_after_much_that_is_new_and_among_bytes_that_repeat() {
    let old = noise(300_000, 1);
    let fresh = noise(500_000, 2);
    assert!(edit_bytes(&old, &[&fresh[..], &old[7..]].concat()) < fresh.len() + 100);

    let mut zeros = vec![0; 1 << 20];
    let before = zeros.clone();
    zeros.splice(500_000..500_000, noise(30, 3));
    assert!(edit_bytes(&before, &zeros) < 100);
}

#[test]
fn a_line_inserted_among_lines_of_one_width_costs_that_line() {
    for filler in ["", "\"comment\":\"the same long text on every line\","] {
        let mut random = Rng::with_seed(1);
        let mut line = || format!("{{{filler}\"action\":\"block\",\"id\":\"{:08x}\"}}\n", random.u32(..));
        let mut lines: Vec<_> = std::iter::repeat_with(&mut line).take(10_000).collect();
        let old = lines.concat();
        lines.insert(30, line());
        lines.remove(5000);
        let bytes = edit_bytes(old.as_bytes(), lines.concat().as_bytes());
        assert!(bytes < 150, "{bytes}");
    }
}

/// A search that is quadratic here would not end within the test's time limit.
#[test]
fn a_base_that_agrees_in_every_other_byte_is_not_compared_again_after_each_match() {
    let start: Vec<u8> = (1..=16).flat_map(|low| [low, 0]).collect();
    let rest: Vec<u8> = noise(1 << 20, 1).into_iter().flat_map(|low| [low | 128, 0]).collect();
    assert!(edit_bytes(&[&start[..], &rest].concat(), &start.repeat(1 << 16)) < 1000);
}

#[test]
fn a_program_whose_addresses_have_moved_costs_a_fraction_of_them() {
    let old = noise(1 << 20, 1);
    let mut new = old.clone();
    new.iter_mut().skip(1000).step_by(20).for_each(|byte| *byte = byte.wrapping_add(8));
    assert!(edit_bytes(&old, &new) < 1000, "{}", edit_bytes(&old, &new));
}

#[test]
fn files_that_are_renamed_swapped_or_renamed_and_edited_cost_their_names() {
    let first = noise(100_000, 1);
    let second = noise(300_000, 2);
    let base = content(&[("a", &first), ("b", &second)]);
    let edited = [&second[..5000], b"edit", &second[5000..]].concat();
    for target in
        [[("a", &first), ("c", &second)], [("a", &second), ("b", &first)], [("c", &first), ("d", &edited)]]
    {
        assert!(pack_bytes(&base, &content(&target)) < 100);
    }
}

#[test]
fn a_cold_start_and_an_unlike_value_cost_what_zstd_takes() {
    let text = |seed| {
        let mut random = Rng::with_seed(seed);
        (0..50_000).map(|_| format!("0.0.0.0 ads-{}.example.com\n", random.u32(..))).collect::<String>()
    };
    let old = text(1);
    let new = text(2);
    let allowed = zstd::encode_all(new.as_bytes(), 3).unwrap().len() * 11 / 10;
    assert!(pack_bytes(&Content::default(), &content(&[("k", &new)])) < allowed);
    assert!(edit_bytes(old.as_bytes(), new.as_bytes()) < allowed);
}

#[test]
fn random_edits_of_random_contents_come_back_whole() {
    let mut random = Rng::with_seed(1);
    let mut values: Vec<Vec<u8>> = vec![Vec::new(); 4];
    let mut base = Content::default();
    for _ in 0..2000 {
        let other = values[random.usize(..4)].clone();
        let value = &mut values[random.usize(..4)];
        let at = random.usize(..=value.len());
        let end = random.usize(at..=value.len().min(at + 900));
        match random.u8(..5) {
            0 => *value = other,
            1 => value[at..end].iter_mut().step_by(random.usize(1..30)).for_each(|byte| *byte ^= 1),
            2 => drop(value.splice(at..end, vec![random.u8(..2); random.usize(..900)])),
            3 => drop(value.splice(at..end, other[..other.len().min(500)].to_vec())),
            _ => drop(value.splice(at..end, noise(random.usize(..900), random.u64(..)))),
        }
        let present = ["a", "b", "c", "d"].into_iter().zip(&values).filter(|_| random.u8(..8) > 0);
        let target = content(&present.collect::<Vec<_>>());
        pack_bytes(&base, &target);
        base = target;
    }
}

#[test]
fn a_pack_that_passes_its_limit_is_not_made() {
    let base = Content::default();
    let target = content(&[("k", noise(5000, 1))]);
    assert_eq!([9999, 4000].map(|max| Packing::new(&base, &target).pack(&[], max).is_some()), [true, false]);
}

#[test]
fn the_documented_records_unpack_as_documented() {
    let records = b"\x01a\x00\x01b\x01\x02hi\x01c\x02\x01a\x08\x0d\x04\x08--\x0e\x0b\x00\x01\x00";
    let base = content(&[("a", "abcdef")]);
    assert!(fault(records, &base, &content(&[("b", "hi"), ("c", "cde--acc")]), 999).is_none());
}

#[test]
fn a_pack_that_claims_too_much_or_lacks_its_base_is_refused() {
    let base = content(&[("a", noise(1000, 1))]);
    let again_and_again = [b"\x01k\x02\x01a\xe8\x07\xa1\x1f\x00".repeat(100), b"\x01k\x00".repeat(10_000)];
    let huge = b"\x01k\x01\xff\xff\xff\xff\xff\xff\xff\xff\x7f".to_vec();
    for records in again_and_again.into_iter().chain([huge]) {
        assert!(matches!(fault(&records, &base, &base, 50_000), Some(BadPack::TooLarge(50_000))));
    }
    for records in
        [&b"\x01k\x02\x01b\x01\x05\x00"[..], b"\x01k\x02\x01a\x01\x05\x03", b"\x01k\x02\x01a\x01\x05\xd0\x0f"]
    {
        assert!(matches!(fault(records, &base, &base, 999), Some(BadPack::WrongBase)));
    }
    for records in [
        &b"\x01k\x01\x05cut"[..],
        b"\x01k\x02\x01a\x01\x01\x00",
        b"\x01k\x03",
        b"\x01k\x04",
        b"\x01\n\x00",
        b"\x01k",
    ] {
        assert!(matches!(fault(records, &base, &base, 999), Some(BadPack::Malformed(_))), "{records:?}");
    }
}
