//! Groups that share a name in one process, one after another or on different devices.
//!
//! Each test has a process to itself, since communicator names are global to a process.

use std::{thread, time::Duration};

use hccl::{Comm, Config, Device, ErrorKind, Graph, Result, RootInfo};
use test_support::{assert_fails, process};

use crate::{
    groups::{table_of, threads},
    triangle,
};

const LATE: Duration = Duration::from_millis(300);

fn alone(body: impl FnOnce() -> Result<()>) {
    let job = format!("{:?} {}", thread::current().name(), std::process::id());
    process::alone(&[("HCCL_RS_JOB", &job)], body);
}

fn config() -> Config {
    Config::new().with_timeout(Duration::from_secs(30))
}

fn named() -> Config {
    config().with_name("tp")
}

fn all<T>(outcomes: Vec<Result<T>>) -> Result<Vec<T>> {
    outcomes.into_iter().collect()
}

fn assert_sums(comm: &Comm) -> Result<()> {
    let sum = triangle(comm, &comm.device().new_stream()?)?;
    assert_eq!(sum, (1..=comm.size()).sum::<usize>());
    Ok(())
}

fn assert_all_sum(group: &[Comm]) -> Result<()> {
    all(threads(group.len(), |rank| assert_sums(&group[rank]))).map(drop)
}

fn close(group: Vec<Comm>) -> Result<()> {
    group.into_iter().try_for_each(Comm::close)
}

fn by_devices(cards: &[u32]) -> Result<Vec<Comm>> {
    let devices = cards.iter().map(|&card| Device::new(card as usize));
    Comm::from_devices(&all(devices.collect())?, &named())
}

fn by_table(cards: &[u32]) -> Result<Vec<Comm>> {
    let join = |rank| Comm::from_rank_table(&table_of(cards), rank, &config());
    all(threads(cards.len(), join))
}

/// Has `size` ranks form a group three times, while a different rank is late to close each.
fn form_again_and_again(
    size: usize,
    join: impl Fn(usize, usize) -> Result<Comm> + Sync,
) -> Result<()> {
    let ranks = threads(size, |rank| {
        (0..3).try_for_each(|round| {
            let comm = join(round, rank)?;
            assert_sums(&comm)?;
            if rank == round {
                thread::sleep(LATE);
            }
            comm.close()
        })
    });
    all(ranks).map(drop)
}

#[test]
fn a_table_forms_again_with_one_rank_late() {
    alone(|| {
        let table = table_of(&[4, 1, 6]);
        form_again_and_again(3, |_, rank| Comm::from_rank_table(&table, rank, &config()))
    });
}

#[test]
fn two_groups_from_root_info_form_again_at_once_with_ranks_late() {
    alone(|| {
        let groups = threads(2, |group| {
            let first = Device::new(3 * group)?;
            let roots = all((0..3).map(|_| RootInfo::new(first)).collect())?;
            form_again_and_again(3, |round, rank| {
                let device = Device::new(3 * group + rank)?;
                Comm::from_root_info(&roots[round], rank, 3, device, &named())
            })
        });
        all(groups).map(drop)
    });
}

#[test]
fn a_sub_group_forms_again_with_one_rank_late() {
    alone(|| {
        let world = Comm::from_devices(&Device::all()?[..3], &config())?;
        form_again_and_again(3, |_, rank| {
            Ok(world[rank].sub_group(&[0, 1, 2], &named())?.unwrap())
        })
    });
}

#[test]
fn one_member_leaves_a_sub_group_before_another_has_made_it() {
    alone(|| {
        let world = Comm::from_devices(&Device::all()?[..3], &config())?;
        let member = |rank: usize| world[rank].sub_group(&[0, 1, 2], &config());
        let first = member(0)?.unwrap();
        let second = member(1)?.unwrap();
        first.close()?;
        close(vec![second, member(2)?.unwrap()])
    });
}

#[test]
fn groups_of_one_name_on_other_devices_form_again_in_turn() {
    alone(|| {
        for form in [by_devices, by_table] {
            let cards = [[0, 1], [2, 3]];
            let mut groups = [form(&cards[0])?, form(&cards[1])?];
            let name = groups[0][0].name()?;
            for turn in [0, 1, 1, 0, 1] {
                close(std::mem::take(&mut groups[turn]))?;
                groups[turn] = form(&cards[turn])?;
                assert_eq!(groups[turn][1].name()?, name);
                groups.iter().try_for_each(|group| assert_all_sum(group))?;
            }
            groups.into_iter().try_for_each(close)?;
        }
        Ok(())
    });
}

#[test]
fn survivors_do_not_wait_for_a_rank_that_keeps_its_end() {
    alone(|| {
        for form in [by_devices, by_table] {
            let mut old = form(&[0, 1, 2])?;
            let stuck = old.pop().unwrap();
            close(old)?;
            let new = form(&[0, 1])?;
            stuck.close()?;
            assert_all_sum(&new)?;
            close(new)?;
        }
        Ok(())
    });
}

#[test]
fn a_group_that_waits_for_a_rank_holds_up_no_close_of_its_name() {
    alone(|| {
        let other = by_devices(&[2, 3])?;
        let root = RootInfo::new(Device::new(0)?)?;
        let join = |rank| Comm::from_root_info(&root, rank, 2, Device::new(rank)?, &named());
        thread::scope(|scope| {
            let first = scope.spawn(|| join(0));
            thread::sleep(LATE);
            close(other)?;
            let second = join(1)?;
            let group = vec![first.join().unwrap()?, second];
            assert_all_sum(&group)?;
            close(by_devices(&[2, 3])?)?;
            close(group)
        })
    });
}

#[test]
fn a_member_that_keeps_its_old_end_is_named_by_the_deadline() {
    alone(|| {
        let mut old = by_table(&[0, 5])?;
        let kept = old.pop().unwrap();
        close(old)?;
        assert_fails(
            Comm::from_rank_table(&table_of(&[0, 5]), 0, &config().with_timeout(LATE)),
            ErrorKind::Timeout,
            &["\"hccl_world_group\"", "device 5", "drop it"],
        );
        kept.close()?;
        assert_all_sum(&by_table(&[0, 5])?)
    });
}

/// Aborts and drops `comm`, and returns a graph that keeps its HCCL object alive.
fn keep_a_graph(comm: Comm) -> Result<Graph> {
    let stream = comm.device().new_stream()?;
    let graph = stream.capture(|stream| comm.barrier(stream))?;
    comm.abort()?;
    Ok(graph)
}

#[test]
fn the_error_blames_a_graph_that_holds_the_name() {
    alone(|| {
        let forms = [by_devices, by_table];
        for (form, name) in forms.into_iter().zip(["\"tp\"", "\"hccl_world_group\""]) {
            let graphs = all(form(&[0, 1])?.into_iter().map(keep_a_graph).collect())?;
            assert_fails(form(&[0, 1]), ErrorKind::Unavailable, &["live graph", name]);
            assert_all_sum(&form(&[2, 3])?)?;
            drop(graphs);
            assert_all_sum(&form(&[0, 1])?)?;
        }
        Ok(())
    });
}

#[test]
fn a_graph_on_one_device_leaves_no_other_rank_waiting() {
    alone(|| {
        let graph = keep_a_graph(by_devices(&[0, 1])?.pop().unwrap())?;
        let parts = ["live graph", "device 1"];
        assert_fails(by_devices(&[0, 1]), ErrorKind::Unavailable, &parts);
        drop(graph);
        assert_all_sum(&by_devices(&[0, 1])?)
    });
}

#[test]
fn a_table_waits_for_a_rank_that_drops_its_graph_and_tries_again() {
    alone(|| {
        let join = |rank| Comm::from_rank_table(&table_of(&[0, 1]), rank, &config());
        let ranks = threads(2, |rank| {
            let graph = keep_a_graph(join(rank)?)?;
            if rank == 1 {
                assert_fails(join(rank), ErrorKind::Unavailable, &["live graph"]);
                thread::sleep(LATE);
            }
            drop(graph);
            assert_sums(&join(rank)?)
        });
        all(ranks).map(drop)
    });
}

#[test]
fn a_graph_of_a_table_is_named_whatever_the_next_one_is_called() {
    alone(|| {
        let _graph = keep_a_graph(by_table(&[3])?.remove(0))?;
        let next = Comm::from_rank_table(&table_of(&[3]), 0, &named());
        assert_fails(next, ErrorKind::Unavailable, &["live graph", "rank table"]);
        Ok(())
    });
}

#[test]
fn many_groups_of_one_name_come_and_go_at_their_own_pace() {
    alone(|| {
        let groups = threads(4, |group| {
            let cards = [2 * group as u32, 2 * group as u32 + 1];
            (0..15).try_for_each(|round| {
                let comms = match round % 2 {
                    0 => by_devices(&cards)?,
                    _ => all(threads(2, |rank| {
                        Comm::from_rank_table(&table_of(&cards), rank, &named())
                    }))?,
                };
                assert_all_sum(&comms)?;
                close(comms)
            })
        });
        all(groups).map(drop)
    });
}
