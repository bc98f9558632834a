"""The life of replicas, with no Ray and no real time."""

import copy
from collections import Counter
from random import Random

import pytest
from support.fleets import Simulation
from support.running import toy_graph

from omni_orchestrate import StageError
from omni_orchestrate.fleet import fleet
from omni_orchestrate.fleet.reconcile import Demand, Enter, reconcile
from omni_orchestrate.fleet.replica import DRAINS, LEAVING, State
from omni_orchestrate.graph.graph import Graph

STAGES = {
    "dice": {"uses": "Dice", "cpus": 1},
    "loud": {"uses": "upper", "inputs": "dice", "worker": "dice"},
    "once": {"uses": "unmarked", "inputs": "dice", "replicas": 2},
    "card": {"uses": "SlowLoader", "gpus": 0.3, "alone": True},
}
ON_DEMAND = {  # `dice` follows `loud`, with which it shares a worker
    **STAGES,
    "loud": STAGES["loud"] | {"replicas": {"min": 0, "max": 4}},
    "card": STAGES["card"] | {"replicas": {"min": 0, "max": 4, "shrink_seconds": 5}},
}
ROOM_AT_START = 2
SEEDS = 60


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    return Graph.load(toy_graph(folder, STAGES, {name: name for name in STAGES}, limits={"restarts": 2}))


@pytest.fixture(scope="module")
def on_demand(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    return Graph.load(toy_graph(folder, ON_DEMAND, {name: name for name in STAGES}, limits={"restarts": 2}))


def checked_reconcile(processes, goal, world):
    before = [copy.copy(vars(process)) for process in processes]
    actions = reconcile(processes, goal, world)
    assert before == [vars(process) for process in processes]
    entered = {action.process: action.state for action in actions if isinstance(action, Enter)}
    # Only a restart in place pauses the last one, and only a worker that nobody needs is unloaded.
    if any(process.state is State.READY for process in processes) and (goal.replicas or goal.demand is not Demand.NONE):
        assert {State.READY, State.VACATING} & {entered.get(process, process.state) for process in processes}
    assert sum(entered.get(process, process.state) is State.VACATING for process in processes) <= 1
    return actions


def act(sim, random, stages):
    """One event. Returns True for a crash, since nothing else may fail a request."""

    def some(*states):
        return random.sample(found := sim.processes(*states), min(1, len(found)))

    stage, kind = random.choice(stages), random.choices(EVENTS, WEIGHTS)[0]
    match kind:
        case "scale" | "restart":
            sim.change(stage, random.randint(not sim.graph.nodes[stage].on_demand, 4) if kind == "scale" else None)
        case "autoscale" if not (goal := sim.fleet.goals[worker := sim.graph.nodes[stage].worker]).awaited:
            sim.fleet.want(worker, max(1, goal.replicas + random.choice([-1, 1])), "")
        case "drain":
            sim.drain_nodes()
        case "room":
            sim.room = random.choice([len(sim.held), 100])
        case "request":
            sim.request(stage, dice={"affinity": random.randrange(9)})
        case "hold":
            sim.holds.append(sim.hold(stage))
        case "release" if sim.holds:
            sim.fleet.holds.remove(sim.holds.pop(0))
        case "end" if sim.dispatcher.states:
            sim.dispatcher.abort(min(sim.dispatcher.states, key=lambda state: state.key))
        case "greet" | "load":
            for process in some(State.LOADING):
                sim.load(process) if kind == "load" else sim.greet(process)
        case "failed load":
            for process in some(State.LOADING):
                sim.crash(process, "could not start.")
        case "crash" | "stall":
            for process in some(State.READY, State.STOPPING, *DRAINS):
                sim.fleet.fail(process.replicas[-1], "failed.", set() if kind == "stall" else None)
        case "time":
            sim.pass_time(random.choice([0.1, 0.1, 0.1, 2, 11, 61, 121]))
    return kind in ("crash", "stall")


EVENTS, WEIGHTS = zip(
    *{"scale": 3, "restart": 2, "autoscale": 1, "drain": 0.5, "room": 1.5, "request": 3, "end": 2}.items(),
    *{"greet": 1, "load": 6, "failed load": 2, "crash": 2, "stall": 0.5, "time": 9}.items(),
    *{"hold": 0.5, "release": 1}.items(),
    strict=True,
)


@pytest.mark.parametrize("kind", ["graph", "on_demand"])
def test_any_order_of_events_settles_and_never_drops_the_last_working_replica(kind, request, monkeypatch):
    graph = request.getfixturevalue(kind)
    monkeypatch.setattr(fleet, "reconcile", checked_reconcile)
    seen = set()
    for seed in range(SEEDS):
        random = Random(seed)
        sim, stages = Simulation(graph), random.sample(list(STAGES), random.choice([1, 1, 2]))
        for _ in range(random.randrange(200)):
            ended = len(sim.results)
            if not act(sim, random, stages):
                assert "stage_crashed" not in [result.error_code for result in sim.results[ended:]], seed
            seen |= {process.state for process in sim.processes()}
            for worker, processes in sim.replicas.by_worker.items():
                has_first = any(process.index == 0 and process.state not in LEAVING for process in processes)
                assert has_first or graph.nodes[worker].on_demand, seed
            loading = [process.replicas[0].assignment for process in sim.processes(State.LOADING)]
            assert max(Counter(place.bundle for place in loading if place.gpus).values(), default=0) <= 1, seed

        for _ in range(100):  # with whatever room there is, and with requests that never end
            if all(call.done() for call in sim.calls):
                break
            sim.now += 10
            sim.run(1)
        assert all(call.done() for call in sim.calls), seed

        sim.room = 100
        for _ in range(3):
            sim.now += 30
            sim.run(1)
        assert all(state.key >= 0 for state in sim.dispatcher.states) and all(hold.done() for hold in sim.holds), seed
        for state in list(sim.dispatcher.states):
            sim.dispatcher.abort(state)
        kept = sim.hold(*STAGES)
        counts = {worker: random.randint(1, 3) for worker in sim.replicas.by_worker}
        calls = [sim.change(worker, count) for worker, count in counts.items()]
        for _ in range(4):
            sim.now += 30 * any(sim.processes(State.BACKOFF))
            sim.run(2)
        assert [call.result(0) for call in calls] == [None] * 3, seed
        for worker, count in counts.items():
            assert sim.places(worker) == [(index, "READY") for index in range(count)], seed
        replicas = sim.replicas.all()
        assert {process.node for process in sim.processes()} == {f"node{sim.node}"}, seed
        assert sim.running.keys() == {process.replicas[0].name for process in sim.processes()}, seed
        assert sim.connected == sim.replicas.by_name.keys() == {replica.name for replica in replicas}, seed
        assert (sim.held, sim.asked) == ({replica.assignment.bundle for replica in replicas} - {None}, []), seed
        assert all(replica.peers <= set(replicas) for replica in replicas), seed

        for hold in [kept, *sim.holds]:
            sim.fleet.holds.remove(hold)
        sim.now += 121
        sim.run(2)
        left = [replica for replica in replicas if not graph.nodes[replica.stage].on_demand]
        assert (sim.replicas.all(), len(sim.running)) == (left, len({replica.process for replica in left})), seed
        assert sim.held == {replica.assignment.bundle for replica in left} - {None}, seed
    assert seen == set(State) - {State.CRASHED, State.GONE}


def test_a_request_that_cannot_move_holds_up_no_restart_and_no_growth(graph):
    sim = Simulation(graph)
    unread = sim.request("once")
    restart = sim.change("once")
    sim.run(5)
    assert not restart.done()
    sim.run(10)
    assert restart.result(0) is None
    assert sim.places("once") == [(0, "LINGERING"), (0, "READY"), (1, "READY")]
    assert [line.partition(",")[0] for line in sim.warnings] == ["once/0 has requests that cannot move"]
    growth = sim.change("once", 3)
    sim.run(1)
    assert (growth.result(0), sim.results) == (None, [])
    sim.dispatcher.abort(unread)
    sim.run(1)
    assert sim.places("once") == [(0, "READY"), (1, "READY"), (2, "READY")]


def test_a_replica_that_is_still_leaving_is_taken_back_when_the_stage_grows(graph):
    sim = Simulation(graph)
    sim.request("once", once={"replica": 1})
    running = set(sim.running)
    sim.change("once", 1)
    sim.run(11)
    assert sim.change("once", 2).result(0) is None
    assert set(sim.running) == running


def test_a_restart_in_place_fails_in_the_end_and_not_the_request_that_holds_it_up(graph):
    sim = Simulation(graph, room=ROOM_AT_START)
    sim.request("once")
    restart = sim.change("dice")
    sim.run(15)
    waiting = sim.request("loud")
    assert (sim.places("dice"), waiting.attempt.running) == ([(0, "VACATING")], set())
    sim.run(60)
    with pytest.raises(StageError, match="no room for a successor beside dice/0 with loud/0, and its requests could"):
        restart.result(0)
    assert (sim.places("dice"), waiting.attempt.running, sim.results) == ([(0, "READY")], {"dice", "loud"}, [])


def test_a_stream_that_cannot_catch_up_finishes_where_it_is(graph):
    sim = Simulation(graph)
    sim.change("dice", 2)
    sim.run(1)
    young, old = (sim.request("dice", dice={"affinity": 1}) for _ in range(2))
    old.can_catch_up = lambda: False
    sim.change("dice", 1)
    sim.run(1)
    assert [replica.active for replica in sim.replicas.of("dice")] == [{young.key}, {old.key}]


def test_an_affinity_moves_only_to_give_a_new_replica_its_share_or_when_its_own_has_gone(graph):
    sim = Simulation(graph)

    def homes(count):
        sim.change("dice", count)
        sim.run(2)
        return [sim.replicas.choose("dice", None, affinity, None).process.index for affinity in range(12)]

    three, four, restarted, two = map(homes, (3, 4, None, 2))
    assert [new for old, new in zip(three, four, strict=True) if old != new] == [3, 3, 3]
    assert (Counter(four), restarted) == (dict.fromkeys(range(4), 3), four)
    assert all(old == new for old, new in zip(four, two, strict=True) if old < 2)


def test_more_replicas_than_there_are_files_for_are_refused_at_once(graph):
    sim = Simulation(graph, max_peers=8)
    running = set(sim.running)
    with pytest.raises(StageError, match=r"allows 8 replicas in all. Raise `ulimit -Hn`"):
        sim.change("once", 100).result(0)
    assert (set(sim.running), len(sim.warnings)) == (running, 1)
