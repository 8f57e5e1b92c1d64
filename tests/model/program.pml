/*
 * Two programs that may make any call at any time, and what they are promised:
 *
 *   - Bytes come once and in order.
 *   - End of file comes only after the last byte, or after an error has been reported.
 *   - An error needs a cause: a death, bytes sent to an end that will never read them, or a lane
 *     that broke at a moment of doubt.
 *   - When nothing more can happen, no hand-back is waiting, and no reader lacks anything.
 */

#define ME programs[me]
#define PEER programs[1 - me]

/* What a scenario allows, beside sending and receiving. */
#define MAY_PIN 1
#define MAY_SHUT_WRITE 2
#define MAY_SHUT_READ 4
#define MAY_CLOSE 8
#define MAY_CLOSE_SHARED 16
#define MAY_BREAK 32
#define MAY_DIE 64
#define MAY_BE_BLIND 128

mtype = {
	STEP, SEND, RECV, PIN, SHUT_WRITE, SHUT_READ, CLOSE, CLOSE_SHARED, DIE,
	CARRY, CREDIT, BREAK, DISCONNECT, LOSE
};
mtype action;
byte due[2];	  /* bytes that had arrived when reading was shut down */
bit sent_to_deaf; /* bytes were on their way to an end that had shut down both ways */

#define is_abandoned(end)                                                                          \
	(machines[end].closed && !machines[end].shared &&                                          \
	 programs[end].received < programs[1 - end].sent)
#define has_cause (has_died || in_doubt || sent_to_deaf || is_abandoned(0) || is_abandoned(1))
#define has_ended(end)                                                                             \
	(machines[end].shut_write || (machines[end].closed && !machines[end].shared) ||            \
	 programs[end].is_dead)

/* A call that needs TCP waits for the hand-back, and so does a relative that holds the socket. */
#define is_handed_back (M.stopped || machine_is_stranded)
#define is_waiting (!ME.is_dead && (M.wants_leave && !M.closed || M.shared) && !is_handed_back)
#define can_call (!ME.is_dead && (!M.closed || (M.shared && is_handed_back)))
#define is_open (!ME.is_dead && !M.closed)

/* For a trail: `pan -r -S`. */
inline trace_step()
{
	if
	:: moved ->
		printm(action);
		printf(" at %d: course %d, tx %d, rx %d, news %d, sent %d, received %d, on the leg %d\n", me,
		       M.course, M.tx, M.rx, LANE.news, ME.sent, ME.received, LEG.length)
	:: else
	fi
}

inline report_error()
{
	assert(has_cause);
	ME.saw_error = true;
	M.error = false;
	LEG.error = false
}

inline report_eof()
{
	assert(M.shut_read || (has_ended(1 - me) && ME.received == PEER.sent) || ME.saw_error);
	/* After a shutdown, it still has what had arrived. */
	assert(ME.received >= due[me] || ME.saw_error || has_broken);
	moved = !ME.saw_eof;
	ME.saw_eof = true
}

inline take(value)
{
	assert(value == ME.received);
	ME.received++;
	ME.is_blind = false
}

/* As stream_send(). */
inline call_send()
{
	if
	:: M.error || (LEG.error && (M.tx == TX_TCP || M.tx == TX_DONE)) -> report_error()
	:: (M.tx == TX_TCP || M.tx == TX_DONE) && !leg_is_reset && !leg_is_full ->
		leg_send(ME.sent);
		M.tcp_sent++;
		ME.sent++
	:: M.tx == TX_LANE && M.course == COURSE_RUNNING -> post(BYTE); LANE.sent++; ME.sent++
	:: else
	fi;
	sent_to_deaf = sent_to_deaf || (machines[1 - me].shut_read && machines[1 - me].shut_write)
}

#define is_at_end                                                                                  \
	(M.shut_read -> M.stopped || !machine_awaits_return                                        \
		     : M.saw_end && (M.rx == RX_DONE || (M.rx == RX_LANE && !lane_unread)))

/* As stream_recv(); a stranded stream's remainder gives the same. Sets `moved`. */
inline call_recv()
{
	moved = true;
	if
	:: leg_unread && (M.rx == RX_DONE || M.rx == RX_TCP || (M.rx == RX_READY && machine_tcp_left)) ->
		take(FAR_LEG.bytes[0]);
		leg_drop();
		M.tcp_received++
	:: M.rx == RX_DONE && (M.error || LEG.error) -> report_error()
	:: M.rx == RX_DONE && is_hung_up -> report_eof()
	:: M.rx == RX_LANE && M.course != COURSE_LEAVING && lane_unread ->
		take(machines[1 - me].tx_switch_offset + LANE.consumed);
		LANE.consumed++
	:: M.stopped && M.rx == RX_READY && !machine_tcp_left -> M.rx = RX_LANE
	:: M.stopped && M.rx != RX_DONE && (M.cut || (leg_is_reset && !M.saw_end)) ->
		moved = !ME.saw_error;
		report_error()
	:: is_at_end || (M.stopped && M.rx != RX_DONE) -> report_eof()
	:: else -> moved = false
	fi
}

/* What can no longer matter, so that states which differ only in it are one. */
inline forget()
{
	M.course = 0;
	M.tx = 0;
	M.rx = 0;
	M.tcp_sent = 0;
	M.tcp_received = 0;
	M.resend_from = 0;
	M.return_mark = 0;
	M.wants_leave = 0;
	M.saw_end = 0;
	ME.saw_eof = 0
}

inline die()
{
	has_died = true;
	ME.is_dead = true;
	M.stopped = true;
	leg_close();
	lane_destroy();
	forget()
}

inline shut_down(reading)
{
	if
	:: reading ->
		M.shut_read = true;
		M.wants_leave = M.wants_leave || ME.is_blind;
		ME.is_blind = false;
		LEG.shut_read = M.stopped;
		due[me] = ME.received + (M.course == COURSE_RUNNING && M.rx == RX_LANE && lane_unread)
	:: else ->
		M.shut_write = true;
		ME.has_shut_write = true;
		LEG.fin = LEG.fin || (M.tx == TX_DONE && !leg_is_reset)
	fi;
	sent_to_deaf = sent_to_deaf || (M.shut_read && M.shut_write && PEER.sent > due[me])
}

inline close(is_shared)
{
	M.closed = true;
	M.shared = is_shared;
	ME.is_blind = false;
	if
	:: M.stopped && !M.shared -> leg_close()
	:: else
	fi
}

/* Only the peer's next byte shows whether a header comes. */
#define broke_leaving(end) (machines[end].course == COURSE_FAILED && lanes[end].told & LEAVE)

/*
 * A hand-back's time limit resets the connection if a dead peer's FIN, or the header after a break,
 * is behind bytes that nobody reads; if no header is coming; or if nothing alerts an idle peer.
 */
#define is_stuck(end)                                                                              \
	(machines[end].course == COURSE_LEAVING && programs[1 - end].is_dead &&                    \
		 legs[1 - end].length > RECEIVE_BUFFER ||                                          \
	 machines[end].course == COURSE_FAILED &&                                                  \
	 (machines[end].shared && machines[end].rx == RX_READY ||                                  \
	  (machines[end].shared || machines[end].wants_leave) && machines[end].rx == RX_LANE &&    \
		  (in_doubt || broke_leaving(end) || !lanes[1 - end].broken && !legs[end].length)))

hidden byte is_busy, is_read;

/*
 * Tries all that is bound to happen, and then the reads; a state in which none of it can is judged.
 * After a break, a resend and its header can be stuck behind bytes that a program has not read.
 */
inline check_progress()
{
	is_busy = false;
	for (me : 0 .. 1) {
		machine_step();
		action = STEP;
		trace_step();
		is_busy = is_busy || moved;
		transport_step();
		action = CARRY;
		trace_step();
		is_busy = is_busy || moved
	}
	is_read = false;
	for (me : 0 .. 1) {
		assert(is_busy || !is_waiting || has_broken || has_died || broke_leaving(me))
	}
	for (me : 0 .. 1) {
		if
		:: !is_busy && !is_read && (can_call || is_waiting && !M.closed) ->
			call_recv();
			action = RECV;
			trace_step();
			is_read = moved
		:: else
		fi
	}
	for (me : 0 .. 1) {
		if
		:: is_busy || is_read || is_stuck(0) || is_stuck(1)
		:: can_call ->
			assert(!is_waiting);
			assert(ME.received == PEER.sent || ME.saw_error || M.shut_read);
			assert(!has_ended(1 - me) || ME.saw_eof || ME.saw_error);
			assert(M.tx == TX_TCP || M.tx == TX_LANE || M.tx == TX_DONE)
		:: else -> assert(M.stopped || M.course == COURSE_FAILED && !M.shared && !has_ended(1 - me))
		fi
	}
	skip
}

#define count_at(end)                                                                              \
	(programs[end].has_shut_write + machines[end].shut_read + machines[end].closed +               \
	 programs[end].has_pinned)
#define may(what) ((allowed & what) && count_at(0) + count_at(1) < most_calls)

inline act()
{
	/* A call runs the machine first, unless it finds the lane settled. */
	moved = false;
	if
	:: action == STEP || action == RECV || action == SHUT_READ || action == SHUT_WRITE ||
	   (action == SEND && !(M.tx == TX_LANE && is_staying && !LANE.broken)) ->
		machine_step()
	:: else
	fi;
	if
	:: moved -> action = STEP
	:: action == SEND -> call_send()
	:: action == RECV -> call_recv()
	:: action == PIN -> M.wants_leave = true; ME.has_pinned = true
	:: action == SHUT_WRITE -> shut_down(false)
	:: action == SHUT_READ -> shut_down(true)
	:: action == CLOSE -> close(false)
	:: action == CLOSE_SHARED -> close(true)
	:: action == DIE -> die()
	:: action == CARRY -> transport_step()
	:: action == CREDIT -> LANE.credited = FAR_LANE.consumed
	:: action == BREAK -> LANE.broken = true; has_broken = true
	:: action == DISCONNECT -> LANE.broken = true
	:: action == LOSE -> lose_wire()
	:: else
	fi;
	moved = true;
	trace_step()
}

/* Once both machines have stopped it is the kernel's affair, and only the reads are followed. */
#define has_lane (!machines[0].stopped || !machines[1].stopped)

init {
	c_code {
		lossy = atoi(getenv("LOSSY"));
		fault = atoi(getenv("FAULT"));
		allowed = atoi(getenv("ALLOWED"));
		most_calls = atoi(getenv("CALLS"));
		most_bytes[0] = atoi(getenv("BYTES_OUT"));
		most_bytes[1] = atoi(getenv("BYTES_BACK"));
	};
	if
	:: may(MAY_BE_BLIND) -> programs[0].is_blind = true
	:: may(MAY_BE_BLIND) -> programs[1].is_blind = true
	:: true
	fi;
	do
	:: d_step { !has_lane || !len(wires[0]) && !len(wires[1]) -> check_progress(); action = 0; me = 0 }
	:: atomic {
		has_lane;
		if :: me = 0 :: me = 1 fi;
		if
		:: !M.stopped -> action = STEP
		:: can_call && !M.shut_write && ME.sent < most_bytes[me] -> action = SEND
		:: can_call && (leg_unread || lane_unread || M.shut_read || M.saw_end || is_hung_up) ->
			action = RECV
		:: is_open && !M.stopped && !M.wants_leave && may(MAY_PIN) -> action = PIN
		:: is_open && !M.shut_write && may(MAY_SHUT_WRITE) -> action = SHUT_WRITE
		:: is_open && !M.shut_read && may(MAY_SHUT_READ) -> action = SHUT_READ
		:: is_open && may(MAY_CLOSE) -> action = CLOSE
		:: is_open && may(MAY_CLOSE_SHARED) -> action = CLOSE_SHARED
		:: !has_died && !LEG.is_closed && !M.shared && (allowed & MAY_DIE) -> action = DIE
		:: len(wires[me]) || LANE.awaits_delivery -> action = CARRY
		:: lossy && !LANE.broken && !FAR_LANE.broken && LANE.credited != FAR_LANE.consumed ->
			action = CREDIT
		:: !LANE.broken && (allowed & MAY_BREAK) -> action = BREAK
		:: !LANE.broken && FAR_LANE.broken -> action = DISCONNECT
		:: LANE.broken && len(wires[me]) -> action = LOSE
		:: else
		fi;
		d_step { act(); action = 0; me = 0 }
	}
	od
}
