//! `aclrtValueWait` and `aclrtValueWrite`.

use cann_sys::*;

use crate::harness::*;

#[test]
fn a_wait_ends_when_another_context_writes_what_meets_its_condition() {
    let writer = Stream::in_new_context(0);
    let writing = current_context();
    let waiter = Stream::in_new_context(0);
    let waiting = current_context();
    let word = Buffer::filled(0, 2);
    let write = |value| {
        ok!(aclrtSetCurrentContext(writing));
        ok!(aclrtValueWrite(word.at, value, 0, writer.0));
        writer.sync().unwrap();
        ok!(aclrtSetCurrentContext(waiting));
    };
    for (condition, value, unmet, met) in [
        (ACL_STREAM_WAIT_VALUE_GEQ, 1 << 32, (1 << 32) - 1, 1 << 32),
        (ACL_STREAM_WAIT_VALUE_GEQ, 5, 4, 9),
        (ACL_STREAM_WAIT_VALUE_EQ, 5, 5 | 1 << 40, 5),
        (ACL_STREAM_WAIT_VALUE_AND, 0b0110, 0b1001, 0b0100),
        (ACL_STREAM_WAIT_VALUE_NOR, !0b0110, 0b0110, 0b0010),
    ] {
        write(unmet);
        ok!(aclrtValueWait(word.at, value, condition, waiter.0));
        waiter.hangs();
        write(met);
        waiter.sync().unwrap();
        assert_eq!(word.read(), [met as i32, (met >> 32) as i32]);
    }
    ok!(aclrtDestroyContext(writing));
    ok!(aclrtDestroyContext(waiting));
}

#[test]
fn a_write_keeps_its_place_in_the_stream() {
    let writer = Stream::on(0);
    let waiter = Stream::new();
    let word = Buffer::filled(0, 2);
    let x = Buffer::filled(7, 1);
    let y = Buffer::filled(7, 1);
    let gate = gate(&writer);
    fill(&writer, &x, 0);
    ok!(aclrtValueWrite(word.at, 1, 0, writer.0));
    ok!(aclrtValueWait(
        word.at,
        1,
        ACL_STREAM_WAIT_VALUE_EQ,
        waiter.0
    ));
    copy(&waiter, &x, &y);
    waiter.hangs();
    drop(gate);
    waiter.sync().unwrap();
    assert_eq!(y.read(), [0]);
}

#[test]
fn a_bad_word_condition_or_flag_is_refused() {
    let stream = Stream::on(0);
    let words = Buffer::filled(0, 3);
    let [misaligned, cut] = [4, 8].map(|offset| words.at.wrapping_byte_add(offset));
    fails(
        c!(aclrtValueWait(words.at, 0, 4, stream.0)),
        107000,
        &["kind of wait"],
    );
    fails(
        c!(aclrtValueWrite(words.at, 0, 1, stream.0)),
        107000,
        &["flag"],
    );
    for word in [misaligned, cut] {
        fails(c!(aclrtValueWait(word, 0, 0, stream.0)), 107000, &[]);
        fails(c!(aclrtValueWrite(word, 0, 0, stream.0)), 107000, &[]);
    }
}
