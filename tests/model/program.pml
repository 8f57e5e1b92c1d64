/*
 * Two programs that may make any call at any time, and what they are promised:
 *
 *   - Bytes come once and in order, to the program, to another holder and to a read that we cannot
 *     see. None is ours, or of an earlier connection.
 *   - End of file comes only after the last byte, or after an error has been reported.
 *   - An error comes where TCP gives one, and nowhere else.
 *   - No close or hand-over needs the peer's process, and another holder lacks no byte.
 *   - Nor does a reader that has had a finished stream need it for its end of file.
 *   - Bytes that nobody reads go onto the leg, where an unseen read or wait finds them.
 *   - When nothing more can happen, no call is waiting, no reader lacks anything, and a connection
 *     with no cause to be on TCP is on its lane.
 *
 * The only exceptions are the forced differences below. Where the product breaks a promise in any
 * other way, the claim stands, and test_lease.py lists the scenario as an open fault.
 */

typedef Program {
	unsigned sent : 3;
	unsigned received : 3;
	unsigned due : 3;    /* bytes that had arrived when reading was shut down */
	bit is_sending;	     /* the last byte is on the lane, and its send has not returned */
	bit is_handing_over; /* a fork, spawn or exec has not returned */
	bit execs;
	bit gave_away_unread;
	bit reads_unseen;
	bit is_owed_reset;
	bit saw_eof;
	bit saw_error;
}

/* The socket that takes the leg's place: it has the bytes from `next` to `end`. */
typedef StandIn {
	bit exists;
	unsigned next : 3;
	unsigned end : 3;
	bit is_cut;
}

Program programs[2];
StandIn stand_ins[2];
#define ME programs[me]
#define PEER programs[1 - me]
#define STAND_IN stand_ins[me]
#define FAR machines[1 - me]

mtype = {
	LOOK, LOOK_AT_LANE, STEP, REST, JUDGE, SEND, RECV, RAW_SEND, RAW_RECV, STALL, DROP_LANE,
	SPAWN, EXEC, SHUT_WRITE, SHUT_READ, CLOSE, GO_UNSEEN, HAND_OVER, FORSAKE, HOLDER_EXITS, AGE,
	TICK, GIVE_UP, GIVE_UP_FIN, GO_QUIET, WAKE, CONNECT, TAKE_SPARE, DIE, CARRY, CREDIT, BREAK, DISCONNECT, LOSE
};
mtype action;
byte calls;
bit sent_to_deaf; /* bytes were on their way to an end that had shut down both ways */
bit has_left_for_good;
bit died_at_rest; /* both ends were, on the lane, and the other has stayed so */
bit has_begun; /* calls may be made; unless they may begin early, once all is on the lane */

/* The forced differences from TCP. With any one of them forbidden, a claim must fail. */

#define STOPPED_WRITER 1
#define DEAD_WRITER 2
#define KILLED_OVER_VERBS 3
#define BROKEN_WHILE_CHANGING 4

/* The reader gives the socket away while the writer is stopped. The bytes come when it runs. */
#define writer_is_stopped                                                                          \
	(forbidden != STOPPED_WRITER && streams[1 - me].stage == STAGE_LANE && FAR.tx != TX_DONE)

/* The same with a writer that dies. The new holder gets a stand-in, or a reset. */
#define writer_died_at_hand_over (forbidden != DEAD_WRITER && has_died && ME.gave_away_unread)

/* The adapter may not have sent a killed writer's last bytes, so its reader gets a reset. */
#define was_killed_over_verbs (forbidden != KILLED_OVER_VERBS && has_died && lossy && !died_at_rest)

/* A lane that breaks during a switch or a leave may end in a reset. */
#define broke_while_changing (forbidden != BROKEN_WHILE_CHANGING && in_doubt)
#define waits_in_doubt (forbidden != BROKEN_WHILE_CHANGING && machine_may_wait_in_vain)

/* What TCP does. */

#define is_gone(end) (requests[end].closed && !streams[end].has_holder)
#define is_abandoned(end) (is_gone(end) && programs[end].received < programs[1 - (end)].sent)
#define tcp_may_reset (sent_to_deaf || is_abandoned(0) || is_abandoned(1))
#define has_ended(end) (requests[end].shut_write || is_gone(end))

/* A byte's value is its place in its stream, and tells the connections apart. */
#define byte_at(place) (4 * connection + place)

inline report_error(is_raw)
{
	assert(tcp_may_reset || writer_died_at_hand_over || was_killed_over_verbs ||
	       broke_while_changing);
	moved = !ME.saw_error || LEG.error || (LEG.own_error && !is_raw);
	ME.saw_error = true;
	LEG.own_error = LEG.own_error && is_raw;
	LEG.error = false
}

inline report_eof(is_raw)
{
	assert(R.shut_read || ME.saw_error ||
	       (has_ended(1 - me) && ME.received >= PEER.sent - PEER.is_sending));
	assert(R.shut_read || ME.saw_error || !ME.is_owed_reset);
	/* After a shutdown, it still has what had arrived. */
	assert(ME.received >= ME.due || ME.saw_error || has_broken || is_raw);
	moved = !ME.saw_eof;
	ME.saw_eof = true
}

inline take(value)
{
	assert(value == byte_at(ME.received));
	ME.received++
}

/* Sending and receiving. A raw call is one that we cannot see, of this process or another. */

#define is_open (!R.closed)
#define holder_runs (S.has_holder && !ME.is_handing_over)
#define reads_raw (holder_runs || (ME.reads_unseen && is_open))
#define reads_through_us (is_open && (!reads_raw || (allowed & MAY_TAKE_TURNS)))

/* As stream_send(). */
inline call_send(is_raw)
{
	holds = is_raw || !has_lease || sends_over_leg;
	if
	:: (LEG.own_error && !is_raw) || (LEG.error && holds) -> report_error(is_raw)
	:: holds && !leg_is_reset && !leg_is_full -> leg_send(byte_at(ME.sent)); ME.sent++
	:: !holds && sends_over_lane ->
		LANE.bytes[LANE.sent] = byte_at(ME.sent);
		post(BYTE);
		LANE.sent++;
		ME.sent++;
		if
		:: fault == NO_LOOK_AFTER_SEND || (machines_news == M.news && !LANE.broken)
		:: else -> ME.is_sending = true; look_at_leg(); look_at_lane()
		fi
	:: else
	fi;
	sent_to_deaf = sent_to_deaf || (requests[1 - me].shut_read && requests[1 - me].shut_write)
}

/* As stream_recv(). Sets `moved`. */
inline call_recv(is_raw)
{
	moved = true;
	holds = is_raw || !has_lease || receives_over_leg;
	if
	:: holds && STAND_IN.next < STAND_IN.end -> take(byte_at(STAND_IN.next)); STAND_IN.next++
	:: holds && STAND_IN.is_cut -> STAND_IN.is_cut = false; report_error(is_raw); moved = true
	:: holds && STAND_IN.exists -> report_eof(is_raw)
	:: leg_unread && (holds || (M.rx == RX_READY && machine_tcp_left)) ->
		take(FAR_LEG.bytes[0]);
		leg_drop();
		LEG.received = LEG.received + !is_raw;
		LEG.received_unseen = LEG.received_unseen + is_raw;
		R.lacks_evidence = R.lacks_evidence && is_raw;
		S.awaits_reader = S.awaits_reader && is_raw
	:: holds && (LEG.error || (LEG.own_error && !is_raw)) -> report_error(is_raw)
	:: holds && (leg_has_hung_up || LEG.shut_read) -> report_eof(is_raw)
	:: !holds && receives_over_lane && lane_unread ->
		take(FAR_LANE.bytes[LANE.consumed]);
		LANE.consumed++
	:: !is_raw && has_lease && ends_reading && !machine_awaits_return -> report_eof(is_raw)
	:: else -> moved = false
	fi
}

#define lane_has_changed                                                                           \
	(M.news != machines_news || M.is_broken != LANE.broken ||                                  \
	 (!M.is_delivered && !LANE.awaits_delivery))
#define leg_has_changed                                                                            \
	(M.pollin != leg_pollin || M.is_hung_up != leg_has_hung_up || M.pollhup != leg_pollhup ||  \
	 M.pollerr != leg_is_reset)
#define has_looked (!has_lease || (!lane_has_changed && !leg_has_changed))

/* Hand-overs: hand_over.c, holders.c and stand_in.c. */

inline holders_add(by_exec)
{
	S.has_holder = true;
	ME.is_handing_over = true;
	ME.execs = by_exec;
	R.leave = has_lease;
	R.hands_over = has_lease
}

inline copy_to_stand_in(value)
{
	assert(value == byte_at(STAND_IN.end));
	STAND_IN.end++
}

/* As lease_take_last_bytes(). */
inline stand_in_install()
{
	STAND_IN.exists = true;
	STAND_IN.next = ME.received;
	STAND_IN.end = ME.received;
	do
	:: M.rx == RX_READY && machine_tcp_left && leg_unread ->
		copy_to_stand_in(FAR_LEG.bytes[0]);
		leg_skip()
	:: else -> break
	od;
	waits = !receives_over_lane && machine_tcp_left;
	for (slot : LANE.consumed .. (waits -> 0 : LANE.arrived) - 1) {
		copy_to_stand_in(FAR_LANE.bytes[slot])
	}
	STAND_IN.is_cut = waits || M.cut || LEG.own_error || (!M.reset_is_ours && LEG.error);
	LEG.own_error = false;
	S.for_good = true;
	M.rx = (fault == STAND_IN_COPIES -> M.rx : RX_DONE)
}

inline end_process()
{
	ME.is_handing_over = false;
	ME.execs = false;
	R.closed = true;
	R.closed_with_unread = has_lease && (lane_unread || (M.rx != RX_LANE && leg_unread));
	lease_destroy();
	destroy_lane(true)
}

/* A dead writer's FIN can lie behind bytes that the leg has no room for. */
#define fin_is_held_back (has_died && FAR_LEG.fin && !leg_has_hung_up && M.tx == TX_DONE)
#define has_outwaited_peer (has_looked && ((allowed & MAY_STOP_LONG) || fin_is_held_back))
#define is_handed_over                                                                             \
	(!has_lease || machine_is_orphaned || has_outwaited_peer ||                                \
	 ((allowed & MAY_STOP) && machine_is_released))

/* await_hand_over() returns. */
inline hand_over()
{
	if
	:: has_lease && machine_is_orphaned -> stand_in_install()
	:: else
	fi;
	if
	:: !ME.execs -> ME.is_handing_over = false
	:: else -> end_process()
	fi
}

inline holder_exits()
{
	S.has_holder = false;
	close_leg_if_unheld()
}

/* Endings. */

inline shut_down(reading)
{
	if
	:: reading ->
		R.shut_read = true;
		LEG.shut_read = !has_lease;
		ME.due = ME.received + (machine_is_running && M.rx == RX_LANE && lane_unread)
	:: else ->
		R.shut_write = true;
		LEG.fin = LEG.fin || (!has_lease && !leg_is_reset)
	fi;
	S.for_good = S.for_good || S.stage == STAGE_IDLE || S.stage == STAGE_TCP;
	sent_to_deaf = sent_to_deaf || (R.shut_read && R.shut_write && PEER.sent > ME.due)
}

/* On one host no byte is in flight, so a close with unread bytes is sure to reset. */
inline close()
{
	R.closed = true;
	R.closed_with_unread = has_lease && (lane_unread || (M.rx != RX_LANE && leg_unread));
	R.lacks_evidence = false;
	PEER.is_owed_reset = !lossy && !S.has_holder && !R.shut_write && !R.shut_read &&
			     ME.received < PEER.sent - PEER.is_sending;
	close_leg_if_unheld()
}

#define is_running(end) (streams[end].stage == STAGE_LANE && machines[end].course == COURSE_RUNNING)
#define is_resting(end)                                                                            \
	(is_running(end) && requests[end].is_quiet && lanes[end].credited == lanes[end].sent &&    \
	 !legs[end].aborts)

inline die()
{
	has_died = true;
	died_at_rest = is_resting(0) && is_resting(1) && !has_broken;
	S.has_holder = holder_runs;
	ME.saw_eof = false;
	if
	:: !R.closed -> close()
	:: else
	fi;
	holds = has_lease;
	end_process();
	if
	:: holds -> close_leg_if_unheld()
	:: else
	fi
}

/* The old connection needs nothing of ours any more, and other runs follow it to its end. */
inline connect()
{
	connection = 1;
	sent_to_deaf = false;
	has_left_for_good = false;
	for (me : 0 .. 1) {
		leg_open();
		S.stage = STAGE_TCP;
		S.has_holder = false;
		R.lacks_evidence = 0; R.shut_write = 0; R.shut_read = 0; R.closed = 0;
		R.closed_with_unread = 0;
		ME.sent = 0; ME.received = 0; ME.due = 0; ME.is_handing_over = 0; ME.execs = 0;
		ME.reads_unseen = 0; ME.is_owed_reset = 0; ME.saw_eof = 0; ME.saw_error = 0
	}
	me = 0
}

/* Judging an end that can take no step, while its peer does not run. */

#define is_waiting                                                                                 \
	(has_lease && (is_closed_everywhere -> !may_stop_lingering                                 \
					     : R.hands_over && !machine_is_orphaned &&             \
						       !machine_is_released))
#define is_halfway (has(FAR.told, LEAVE) || has(FAR.told, FOLLOW) || has_broken)
#define leg_has_the_rest (ME.received + FAR_LEG.length >= PEER.sent)
#define is_cut_short (leg_is_reset || has_died)
#define awaits_answer (M.course == COURSE_LEAVING && M.is_delivered && needs_header && !R.has_waited)
/* The peer's one call was to end its stream, and this end has read all of that. */
#define lacks_only_fin                                                                             \
	(calls == 1 && has_ended(1 - me) && has(FAR.told, CLOSED) && !is_abandoned(1 - me) &&      \
	 lossy && !(allowed & MAY_BEGIN_EARLY) && !has_broken && ME.received == PEER.sent &&       \
	 is_open && !ME.reads_unseen && !leg_has_hung_up)
#define is_timing_fin (machine_awaits_fin && !R.fin_is_late)
#define ages ((allowed & MAY_AGE) && has_lease && has_stale_bytes)

inline judge_alone()
{
	/* Behind a close, the leg stays open only while the peer's kernel has no room, as on TCP. */
	assert(!is_waiting || awaits_answer ||
	       (is_closed_everywhere && leg_unacknowledged) ||
	       (!is_closed_everywhere && writer_is_stopped && is_halfway) || waits_in_doubt ||
	       (writer_died_at_hand_over && fin_is_held_back));
	assert(!holder_runs || leg_has_the_rest || writer_is_stopped || is_cut_short);
	assert(!lacks_only_fin || is_timing_fin || ends_reading || LEG.shut_read);
	assert(!(allowed & MAY_AGE) || lossy || !has_lease || ages || awaits_answer ||
	       M.tx == TX_DONE || !keeps_bytes)
}

/* Neither end can step. If no read and no timer changes that, this is how things stay. */
inline judge_both()
{
	for (me : 0 .. 1) {
		moved = moved || ages || may_stop_lingering || may_take_spare || is_timing_fin ||
			(has_lease && awaits_hang_up) ||
			(ME.is_handing_over && (is_handed_over || machine_is_released))
	}
	for (me : 0 .. 1) {
		assert(moved || !(allowed & MAY_AGE) || leg_has_the_rest || is_cut_short ||
		       is_gone(me))
	}
	for (me : 0 .. 1) {
		if
		:: !moved && (reads_raw || is_open) -> raw = reads_raw; call_recv(raw)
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
		if
		:: moved
		:: else ->
			assert(!is_waiting && !ME.is_handing_over);
			assert(is_gone(me) || ME.received == PEER.sent || ME.saw_error ||
			       R.shut_read || (PEER.is_sending && ME.saw_eof));
			assert(is_gone(me) || !has_ended(1 - me) || ME.saw_eof || ME.saw_error);
			assert(!has_lease || !is_open || sends_over_leg || sends_over_lane);
			assert(!((allowed & MAY_RENEW) || connection) || has_left_for_good ||
			       has_broken || has_died || streams[0].has_holder ||
			       streams[1].has_holder || (M.tx == TX_LANE && M.rx == RX_LANE))
		fi
	}
	me = 0
}

/* Once the lane has gone it is the kernel's affair, and only the reads are followed. */
#define has_lane (streams[0].stage != STAGE_PINNED || streams[1].stage != STAGE_PINNED)

/* What can no longer matter, so that states which differ only in it are one. */
inline forget()
{
	if
	:: S.stage == STAGE_PINNED ->
		LEG.sent = 0;
		LEG.received = 0;
		LEG.received_unseen = 0;
		LEG.lost = 0;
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
		M.reached_is_delivered = false
	/* Once the other holders have let go, holders_look() believes the kernel's count. */
	:: S.stage == STAGE_IDLE && !ME.reads_unseen ->
		LEG.received = LEG.received + LEG.received_unseen;
		LEG.received_unseen = 0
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
	       me, S.stage, M.course, M.tx, M.rx, M.told, M.news, M.is_broken, M.is_hung_up);
	printf("sent %d, received %d, on the leg %d, guard %d, reset %d\n", ME.sent, ME.received,
	       LEG.length, LEG.aborts, leg_is_reset)
}

/* An mtype's names count downward. */
#define is_counted (action <= STALL && action >= GO_UNSEEN)
#define begins_run                                                                                 \
	((is_counted && action != GO_UNSEEN) || action == LOOK || action == HAND_OVER ||           \
	 action == FORSAKE || action == AGE || action == TICK || action == GIVE_UP ||              \
	 action == TAKE_SPARE || (action == SEND && !sends_over_lane) ||                           \
	 (action == RECV && (!machine_is_running || M.rx != RX_LANE)))

/* It ends with the soonest look that the code could take. LOOK stands for any later one. */
inline act()
{
	calls = calls + is_counted;
	has_left_for_good = has_left_for_good || (is_counted && action != STALL && action != SPAWN) ||
			    (connection && (is_counted || action == AGE));
	died_at_rest = died_at_rest && !is_counted && action != WAKE;
	raw = action == RAW_SEND || action == RAW_RECV;
	if
	:: action == SEND || action == RAW_SEND -> call_send(raw)
	:: action == RECV || action == RAW_RECV -> call_recv(raw)
	:: action == STALL || action == AGE -> R.leave = true
	:: action == SPAWN || action == EXEC -> holders_add((action == EXEC))
	:: action == SHUT_WRITE || action == SHUT_READ -> shut_down((action == SHUT_READ))
	:: action == CLOSE -> close()
	:: action == GO_UNSEEN -> ME.reads_unseen = true
	:: action == HAND_OVER -> hand_over()
	:: action == DROP_LANE -> R.leave = true; R.hands_over = true; S.for_good = true
	:: action == GIVE_UP -> R.has_waited = true
	:: action == GIVE_UP_FIN -> R.fin_is_late = true
	:: action == GO_QUIET || action == WAKE -> R.is_quiet = action == GO_QUIET
	:: action == FORSAKE -> R.forsakes = true
	:: action == HOLDER_EXITS -> holder_exits()
	:: action == TICK -> machine_stop_lingering()
	:: action == CONNECT -> connect()
	:: action == TAKE_SPARE -> begin_lease()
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
		ME.gave_away_unread = ME.gave_away_unread ||
				      ((allowed & MAY_DIE) && R.hands_over && lane_unread);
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
	if
	:: !moved && M.tx == TX_RESEND && fault != SKIP_BEFORE_RESEND ->
		moved = true;
		step_tx_resend()
	:: else
	fi;
	if :: !moved && has_lease -> moved = true; step_rx() :: else fi;
	if :: !moved && has_lease -> moved = true; step_tx() :: else fi;
	if
	:: !moved && has_lease && machine_is_finished -> machine_stop(); retire_lease(); moved = true
	:: S.stage == STAGE_IDLE -> moved = true; run_idle()
	:: S.stage == STAGE_TCP && spoils_spare -> moved = true; destroy_lane(false)
	:: else
	fi
}

#define is_still (has_looked && !transport_is_busy(0) && !transport_is_busy(1))

#define is_on_lane(end)                                                                            \
	(machines[end].tx == TX_LANE && machines[end].rx == RX_LANE &&                             \
	 has(machines[end].news, REACHED) && machines[end].is_delivered)
#define may(what) (has_lane && is_open && (allowed & what) && calls < most_calls)
#define may_send (has_lane && !R.shut_write && !STAND_IN.exists && ME.sent < most_bytes[me])
#define may_recv (leg_unread || lane_unread || ends_reading || leg_has_hung_up || LEG.own_error)

/* The leg has, or is about to get, bytes that the program has read from the lane. */
#define unsent_by_peer (FAR.tx == TX_RESEND -> FAR_LANE.sent - FAR.resend_from : 0)
#define has_header (FAR_LEG.length && FAR_LEG.bytes[0] >= HEADER)
#define meets_repeats (ME.received + FAR_LEG.length - has_header + unsent_by_peer > PEER.sent)

/* Our FIN could reach the peer's program before the reset that its machine would make of it. */
#define hides_reset                                                                                \
	(lane_unread && (FAR.rx == RX_TCP || ((allowed & (MAY_SPAWN | MAY_EXEC)) &&                \
					      (R.leave || requests[1 - me].leave || LEG.length))))

#define may_die                                                                                    \
	((allowed & MAY_DIE) && !has_died && S.stage != STAGE_PINNED &&                            \
	 ((allowed & MAY_DIE_MIDWAY) || lossy || !(meets_repeats || hides_reset)))

/* One end stops reading through us for good, while both leases run. */
#define may_go_unseen (me == 1 && ((allowed & MAY_TAKE_TURNS) || (is_running(0) && is_running(1))))

/* These need the connection's locks, so they come between two runs of the machine. */
inline choose_call()
{
	if
	:: is_open && may_send -> action = (R.is_quiet -> WAKE : SEND)
	/* A read before the switch counts the leg's bytes first, and then looks. */
	:: reads_through_us && may_recv && (M.rx != RX_READY || heard(SWITCH) || has_looked) ->
		action = RECV
	:: may(MAY_STALL) && has_lease && !R.leave -> action = STALL
	:: may(MAY_DROP_LANE) && has_lease && !R.hands_over -> action = DROP_LANE
	:: may(MAY_SPAWN) && !S.has_holder -> action = SPAWN
	:: may(MAY_EXEC) && !S.has_holder -> action = EXEC
	:: may(MAY_SHUT_WRITE) && !R.shut_write -> action = SHUT_WRITE
	:: may(MAY_SHUT_READ) && !R.shut_read -> action = SHUT_READ
	:: may(MAY_CLOSE) && !ME.is_handing_over -> action = CLOSE
	:: may(MAY_READ_UNSEEN) && !ME.reads_unseen && may_go_unseen -> action = GO_UNSEEN
	:: ME.is_handing_over && is_handed_over -> action = HAND_OVER
	:: has_lane && holder_runs -> action = HOLDER_EXITS
	:: (allowed & MAY_DROP_LANE) && R.hands_over && !R.forsakes && machine_is_released ->
		action = FORSAKE
	:: (allowed & MAY_STOP) && awaits_answer -> action = GIVE_UP
	:: is_timing_fin -> action = GIVE_UP_FIN
	/* A dying peer's FIN comes in time. */
	:: has_lease && awaits_hang_up && !has_died -> action = GIVE_UP
	:: (allowed & MAY_REST) && is_running(me) && !R.is_quiet -> action = GO_QUIET
	:: ages -> action = AGE
	:: may_stop_lingering -> action = TICK
	:: !me && streams[0].stage == STAGE_SPARE && streams[1].stage == STAGE_SPARE ->
		action = CONNECT
	:: may_take_spare -> action = TAKE_SPARE
	:: true
	fi
}

/* These come at any moment. */
inline choose_event()
{
	if
	:: !has_looked -> action = LOOK
	:: has_lease && lane_has_changed && leg_has_changed -> action = LOOK_AT_LANE
	:: holder_runs && may_send -> action = RAW_SEND
	:: reads_raw && may_recv -> action = RAW_RECV
	:: has_begun && may_die -> action = DIE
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
		forbidden = atoi(getenv("FORBIDDEN"));
		allowed = atoi(getenv("ALLOWED"));
		most_calls = atoi(getenv("CALLS"));
		most_bytes[0] = atoi(getenv("BYTES_OUT"));
		most_bytes[1] = atoi(getenv("BYTES_BACK"));
	};
	has_begun = (allowed & MAY_BEGIN_EARLY) != 0;
	if
	:: allowed & MAY_LACK_EVIDENCE -> requests[0].lacks_evidence = true
	:: allowed & MAY_LACK_EVIDENCE -> requests[1].lacks_evidence = true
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
			if
			:: !moved && is_still -> judge_alone()
			:: else
			fi;
			ME.is_sending = ME.is_sending && (moved || R.closed);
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
