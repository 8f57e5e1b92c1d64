/*
 * Two programs that may make any call at any time, and what they are promised:
 *
 *   - Bytes come once and in order, to the program and to an heir.
 *   - End of file comes only after the last byte, or after an error has been reported.
 *   - An error needs a cause: a death, bytes sent to an end that will never read them, or a lane
 *     that broke at a moment of doubt.
 *   - A close or a hand-over ends though the peer's process never runs again: see needs_peer.
 *   - When nothing more can happen, no call is waiting, no reader lacks anything, and a connection
 *     with no cause to be on TCP is on its lane.
 */

typedef Program {
	unsigned sent : 3;
	unsigned received : 3;
	unsigned due : 3; /* bytes that had arrived when reading was shut down */
	bit is_sending;	  /* the last byte is on the lane, and its send has not returned */
	bit is_heirs_turn;
	bit saw_eof;
	bit saw_error;
	bit is_dead;
}

Program programs[2];
#define ME programs[me]
#define PEER programs[1 - me]

mtype = {
	LOOK, LOOK_AT_LANE, STEP, REST, JUDGE, SEND, RECV, STALL, SPAWN, EXEC, SHUT_WRITE, SHUT_READ,
	CLOSE, CLOSE_SHARED, PASS_TURN, HEIR_EXITS, TICK, DIE, CARRY, CREDIT, BREAK, DISCONNECT, LOSE
};
mtype action;
byte calls;
bit sent_to_deaf; /* bytes were on their way to an end that had shut down both ways */
bit has_left_for_good;
bit has_begun; /* calls may be made; unless they may begin early, once all is on the lane */

#define is_gone(end) (wishes[end].closed && !bookings[end].has_heir)
#define is_abandoned(end) (is_gone(end) && programs[end].received < programs[1 - end].sent)
#define has_cause (has_died || in_doubt || sent_to_deaf || is_abandoned(0) || is_abandoned(1))
#define has_ended(end) (wishes[end].shut_write || is_gone(end))

/* The program and its heir take turns. The heir's may begin once the call that made it returns. */
#define is_open (!W.closed && !W.forsakes)
#define can_call (ME.is_heirs_turn || is_open)
#define is_handed_over                                                                             \
	(!has_lease || machine_is_stranded || (!has_left_lane && machine_is_released))
#define is_waiting                                                                                 \
	(has_lease && (is_closed_everywhere -> !may_stop_lingering                                 \
					     : (W.hand_over || W.closed) && !is_handed_over))
#define uses_leg_alone (ME.is_heirs_turn || !has_lease)

inline report_error()
{
	assert(has_cause);
	moved = !ME.saw_error || LEG.error || (LEG.own_error && !ME.is_heirs_turn);
	ME.saw_error = true;
	LEG.own_error = LEG.own_error && ME.is_heirs_turn;
	LEG.error = false
}

inline report_eof()
{
	assert(W.shut_read || ME.saw_error ||
	       (has_ended(1 - me) && ME.received >= PEER.sent - PEER.is_sending));
	/* After a shutdown, it still has what had arrived. */
	assert(ME.received >= ME.due || ME.saw_error || has_broken || ME.is_heirs_turn);
	moved = !ME.saw_eof;
	ME.saw_eof = true
}

inline take(value)
{
	assert(value == ME.received);
	ME.received++;
	W.is_blind = false
}

inline take_from_leg()
{
	take(FAR_LEG.bytes[0]);
	leg_drop();
	if
	:: ME.is_heirs_turn -> LEG.heirs_received++
	:: else -> LEG.received++
	fi
}

inline take_from_lane()
{
	take(FAR_LANE.bytes[LANE.consumed]);
	LANE.consumed++
}

#define has_own_error (LEG.own_error && !ME.is_heirs_turn)
#define sends_on_leg (uses_leg_alone || M.tx == TX_TCP || M.tx == TX_DONE)

/* As stream_send(). */
inline call_send()
{
	if
	:: has_own_error || (LEG.error && sends_on_leg) -> report_error()
	:: sends_on_leg && !leg_is_reset && !leg_is_full -> leg_send(ME.sent); ME.sent++
	:: !sends_on_leg && M.tx == TX_LANE && M.course == COURSE_RUNNING ->
		LANE.bytes[LANE.sent] = ME.sent;
		post(BYTE);
		LANE.sent++;
		ME.sent++;
		if
		:: fault == NO_LOOK_AFTER_SEND || (machines_news == M.news && !LANE.broken)
		:: else -> ME.is_sending = true; look_at_leg(); look_at_lane()
		fi
	:: else
	fi;
	sent_to_deaf = sent_to_deaf || (wishes[1 - me].shut_read && wishes[1 - me].shut_write)
}

#define is_at_end                                                                                  \
	(W.shut_read -> !machine_awaits_return                                                     \
		     : M.saw_end && (M.rx == RX_DONE || (M.rx >= RX_LANE && !lane_unread)))
#define reads_leg_alone (uses_leg_alone || M.rx == RX_DONE)

/* As stream_recv(). Sets `moved`. */
inline call_recv()
{
	moved = true;
	if
	:: leg_unread && (reads_leg_alone || (M.rx <= RX_READY && machine_tcp_left)) ->
		take_from_leg()
	:: reads_leg_alone && (has_own_error || LEG.error) -> report_error()
	:: reads_leg_alone && (leg_has_hung_up || LEG.shut_read) -> report_eof()
	:: !uses_leg_alone && machine_reads_lane && lane_unread -> take_from_lane()
	:: !uses_leg_alone && is_at_end -> report_eof()
	:: else -> moved = false
	fi
}

/* As lease_copy_remainder(): the heir gets a local socket in the leg's place, and reads it all. */
inline read_remainder()
{
	do
	:: M.rx == RX_READY && machine_tcp_left && leg_unread -> take(FAR_LEG.bytes[0]); leg_skip()
	:: else -> break
	od;
	waits = M.rx == RX_READY && machine_tcp_left;
	do
	:: !waits && lane_unread -> take_from_lane()
	:: else -> break
	od;
	if
	:: waits || M.cut || (M.pollerr && !M.saw_end) -> report_error()
	:: else -> report_eof()
	fi;
	M.rx = RX_DONE;
	M.saw_end = false;
	W.closed = true;
	B.has_heir = false
}

inline pass_turn()
{
	if
	:: has_lease && machine_is_stranded -> read_remainder()
	:: else -> ME.is_heirs_turn = true
	fi
}

inline heir_exits()
{
	B.has_heir = false;
	ME.is_heirs_turn = false;
	close_leg_if_unheld()
}

inline make_heir(forsaking)
{
	B.has_heir = true;
	B.for_good = B.for_good || (forsaking && B.stage != STAGE_PINNED);
	W.leave = has_lease;
	W.hand_over = has_lease;
	W.forsakes = forsaking && has_lease
}

inline shut_down(reading)
{
	if
	:: reading ->
		W.shut_read = true;
		W.leave = W.leave || (W.is_blind && has_lease);
		W.hand_over = W.hand_over || (W.is_blind && has_lease);
		W.is_blind = false;
		LEG.shut_read = !has_lease;
		ME.due = ME.received + (M.course == COURSE_RUNNING && M.rx == RX_LANE && lane_unread)
	:: else ->
		W.shut_write = true;
		LEG.fin = LEG.fin || (!has_lease && !leg_is_reset)
	fi;
	B.for_good = B.for_good || B.stage == STAGE_IDLE;
	sent_to_deaf = sent_to_deaf || (W.shut_read && W.shut_write && PEER.sent > ME.due)
}

inline close(is_shared)
{
	B.has_heir = B.has_heir || is_shared;
	W.closed = true;
	W.shared = has_lease && (B.has_heir || W.hand_over);
	W.is_blind = false;
	close_leg_if_unheld()
}

inline die()
{
	has_died = true;
	ME.is_dead = true;
	ME.saw_eof = false;
	W.closed = true;
	lease_destroy();
	end_booking(true);
	close_leg_if_unheld()
}

/*
 * The only waits that need the peer's process. It has told LEAVE or FOLLOW and not yet put its kept
 * bytes on the leg; or it has told CLOSED and not yet closed the leg; or the lane has broken.
 * A close needs it even then only while the peer's kernel has no room for our bytes.
 */
#define FAR machines[1 - me]
#define is_halfway                                                                                 \
	(bookings[1 - me].stage == STAGE_LANE &&                                                   \
	 (((has(FAR.told, LEAVE) || has(FAR.told, FOLLOW)) && FAR.tx != TX_DONE) ||                \
	  has(FAR.told, CLOSED)))
#define needs_peer                                                                                 \
	((is_halfway || has_broken) && (!is_closed_everywhere || LEG.length > window(LEG)))

/* Neither end can step. If no read and no timer changes that, this is how things stay. */
inline judge_both()
{
	for (me : 0 .. 1) {
		if
		:: !moved && can_call -> call_recv()
		:: may_stop_lingering -> moved = true
		:: !moved && B.has_heir && !ME.is_heirs_turn && is_handed_over -> moved = true
		:: else
		fi
	}
	for (me : 0 .. 1) {
		if
		:: !moved && machine_may_wait_in_vain ->
			in_doubt = has_broken;
			machine_reset();
			moved = true
		:: else
		fi
	}
	for (me : 0 .. 1) {
		assert(moved || !is_waiting);
		assert(moved || !can_call || ME.received == PEER.sent || ME.saw_error ||
		       W.shut_read || (PEER.is_sending && ME.saw_eof));
		assert(moved || !can_call || !has_ended(1 - me) || ME.saw_eof || ME.saw_error);
		assert(moved || !can_call || sends_on_leg || (M.tx == TX_LANE && is_staying));
		assert(moved || !(allowed & MAY_RENEW) || has_left_for_good || has_broken || has_died ||
		       bookings[0].has_heir || bookings[1].has_heir ||
		       (has_lease && M.tx == TX_LANE && M.rx == RX_LANE))
	}
	me = 0
}

/* Once the lane has gone it is the kernel's affair, and only the reads are followed. */
#define has_lane (bookings[0].stage != STAGE_PINNED || bookings[1].stage != STAGE_PINNED)

/* What can no longer matter, so that states which differ only in it are one. */
inline forget()
{
	if
	:: B.stage == STAGE_PINNED ->
		LEG.sent = 0;
		LEG.received = 0;
		LEG.heirs_received = 0;
		LANE.news = 0;
		LANE.next_epochs_news = 0;
		LANE.credited = 0;
		LANE.arrived = LANE.consumed;
		FAR_LANE.switch_value = 0;
		FAR_LANE.resend_value = 0
	:: M.rx == RX_DONE ->
		M.reported = 0;
		M.surely_reported = 0;
		M.consumed_at_break = 0;
		M.next_on_leg = 0;
		M.reached_is_delivered = false;
		M.leads = false
	:: else
	fi;
	if
	:: !has_lane ->
		LANE.sent = 0;
		LANE.consumed = 0;
		LANE.arrived = 0;
		for (slot : 0 .. 2) {
			LANE.bytes[slot] = 0
		}
		calls = 0
	:: else
	fi
}

/* For a trail: `pan -r -S`. */
inline trace_step()
{
	printm(action);
	printf(" at %d: stage %d, course %d, tx %d, rx %d, told %x, news %x, broken %d, hung up %d, ",
	       me, B.stage, M.course, M.tx, M.rx, M.told, M.news, M.is_broken, M.is_hung_up);
	printf("sent %d, received %d, on the leg %d, guard %d, reset %d\n", ME.sent, ME.received,
	       LEG.length, LEG.aborts, leg_is_reset)
}

/* An mtype's names count downward. */
#define is_counted (action <= STALL && action >= CLOSE_SHARED)
#define begins_run                                                                                 \
	(is_counted || action == LOOK || action == HEIR_EXITS || action == TICK ||                                \
	 (action == RECV && !ME.is_heirs_turn && (M.course != COURSE_RUNNING || M.rx != RX_LANE)))

/* It ends with the soonest look that the code could take. LOOK stands for any later one. */
inline act()
{
	calls = calls + is_counted;
	has_left_for_good = has_left_for_good || (is_counted && action != STALL && action != SPAWN);
	if
	:: action == SEND -> call_send()
	:: action == RECV -> call_recv()
	:: action == STALL -> W.leave = true
	:: action == SPAWN -> make_heir(false)
	:: action == EXEC -> make_heir(true)
	:: action == SHUT_WRITE -> shut_down(false)
	:: action == SHUT_READ -> shut_down(true)
	:: action == CLOSE -> close(false)
	:: action == CLOSE_SHARED -> close(true)
	:: action == PASS_TURN -> pass_turn()
	:: action == HEIR_EXITS -> heir_exits()
	:: action == TICK -> machine_stop_lingering()
	:: action == DIE -> die()
	:: action == CARRY -> transport_step()
	:: action == CREDIT -> LANE.credited = FAR_LANE.consumed
	:: action == BREAK -> LANE.broken = true; has_broken = true
	:: action == DISCONNECT -> LANE.broken = true
	:: action == LOSE -> lose_wire()
	:: else
	fi;
	if
	:: has_lease && begins_run -> look_at_leg(); look_at_lane()
	:: has_lease && (action == STEP || action == LOOK_AT_LANE) -> look_at_lane()
	:: else
	fi;
	check_invariants();
	trace_step();
	for (me : 0 .. 1) {
		forget()
	}
	action = 0;
	me = 0
}

/* One turn of machine_run()'s loop, or else what follows the run. Sets `moved`. */
inline machine_step()
{
	moved = has_lease;
	if :: moved -> step_course() :: else fi;
	if :: !moved && has_lease -> moved = true; step_rx() :: else fi;
	if :: !moved && has_lease -> moved = true; step_tx() :: else fi;
	if
	:: !moved && has_lease && machine_is_finished ->
		if
		:: machine_is_stranded && B.has_heir && !ME.is_heirs_turn -> read_remainder()
		:: else
		fi;
		machine_stop();
		retire_lease();
		moved = true
	:: B.stage == STAGE_IDLE -> moved = true; run_idle()
	:: else
	fi
}

#define lane_has_changed                                                                           \
	(M.news != machines_news || M.is_broken != LANE.broken ||                                  \
	 (!M.is_delivered && !LANE.awaits_delivery))
#define leg_has_changed                                                                            \
	(M.pollin != leg_pollin || M.is_hung_up != leg_has_hung_up || M.pollhup != leg_pollhup ||  \
	 M.pollerr != LEG.error)
#define has_looked (!has_lease || (!lane_has_changed && !leg_has_changed))
#define is_still (has_looked && !transport_is_busy(0) && !transport_is_busy(1))

#define is_on_lane(end)                                                                            \
	(machines[end].tx == TX_LANE && machines[end].rx == RX_LANE &&                             \
	 has(machines[end].news, REACHED) && machines[end].is_delivered &&                         \
	 legs[end].aborts == lossy)
#define may(what) ((allowed & what) && calls < most_calls)
#define is_own_turn (is_open && !ME.is_heirs_turn)
#define may_send (has_lane && !W.shut_write && ME.sent < most_bytes[me])
#define may_recv (leg_unread || lane_unread || W.shut_read || M.saw_end || leg_has_hung_up)

/* These need the connection's locks, so they come between two runs of the machine. */
inline choose_call()
{
	if
	:: is_own_turn && may_send -> action = SEND
	/* A read before the switch counts the leg's bytes first, and then looks. */
	:: is_own_turn && may_recv && (M.rx != RX_READY || heard(SWITCH) || has_looked) ->
		action = RECV
	:: has_lease && is_own_turn && !W.leave && may(MAY_STALL) -> action = STALL
	:: has_lane && is_own_turn && !B.has_heir && may(MAY_SPAWN) -> action = SPAWN
	:: has_lane && is_own_turn && !B.has_heir && may(MAY_EXEC) -> action = EXEC
	:: has_lane && is_own_turn && !W.shut_write && may(MAY_SHUT_WRITE) -> action = SHUT_WRITE
	:: has_lane && is_own_turn && !W.shut_read && may(MAY_SHUT_READ) -> action = SHUT_READ
	:: has_lane && is_open && may(MAY_CLOSE) -> action = CLOSE
	:: has_lease && is_own_turn && !B.has_heir && may(MAY_CLOSE_SHARED) -> action = CLOSE_SHARED
	:: B.has_heir && !ME.is_heirs_turn && is_handed_over -> action = PASS_TURN
	:: has_lane && B.has_heir && is_handed_over -> action = HEIR_EXITS
	:: may_stop_lingering -> action = TICK
	:: true
	fi
}

/* These come at any moment. */
inline choose_event()
{
	if
	:: !has_looked -> action = LOOK
	:: has_lease && lane_has_changed && leg_has_changed -> action = LOOK_AT_LANE
	:: ME.is_heirs_turn && may_send -> action = SEND
	:: ME.is_heirs_turn && may_recv -> action = RECV
	:: has_begun && B.stage != STAGE_PINNED && !has_died && (allowed & MAY_DIE) &&
	   (!B.has_heir || ME.is_heirs_turn) -> action = DIE
	:: transport_is_busy(me) -> action = CARRY
	:: lossy && !LANE.broken && !FAR_LANE.broken && !len(wires[1 - me]) &&
	   LANE.credited != FAR_LANE.consumed -> action = CREDIT
	:: has_begun && !LANE.broken && (allowed & MAY_BREAK) && !has_broken -> action = BREAK
	:: !LANE.broken && has_broken -> action = DISCONNECT
	:: LANE.broken && len(wires[me]) -> action = LOSE
	:: true -> action = STEP
	fi
}

init {
	c_code {
		lossy = atoi(getenv("LOSSY"));
		fault = atoi(getenv("FAULT"));
		allowed = atoi(getenv("ALLOWED"));
		most_calls = atoi(getenv("CALLS"));
		most_bytes[0] = atoi(getenv("BYTES_OUT"));
		most_bytes[1] = atoi(getenv("BYTES_BACK"));
	};
	has_begun = (allowed & MAY_BEGIN_EARLY) != 0;
	if
	:: allowed & MAY_BE_BLIND -> wishes[0].is_blind = true
	:: allowed & MAY_BE_BLIND -> wishes[1].is_blind = true
	:: true
	fi;
	do
	:: atomic {
		if :: me = 0 :: me = 1 fi;
		choose_event();
		if
		:: action != STEP -> goto done
		:: else
		fi;
step:		skip;
		d_step {
			machine_step();
			/* The peer does not run here, so nothing can come of waiting for it. */
			assert(moved || !is_still || !is_waiting || needs_peer);
			ME.is_sending = ME.is_sending && (moved || ME.is_dead);
			has_begun = has_begun || (is_on_lane(0) && is_on_lane(1));
			action = (moved -> STEP : (action == JUDGE && is_still -> JUDGE : REST))
		};
		if
		:: action == JUDGE -> d_step { judge_both(); action = REST }
		:: action == REST && me == 0 && is_still -> me = 1; action = JUDGE; goto step
		:: action == REST && has_begun -> choose_call()
		:: else
		fi;
done:		skip;
		d_step { act() }
	}
	od
}
