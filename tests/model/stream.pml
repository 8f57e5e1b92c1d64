/*
 * Switching, hand-back, fail-over and ending: preload/lease/machine.c, with the same names and in
 * the same order. world.pml has the lane and the TCP leg, and program.pml the calls and the claims.
 *
 * Each step is atomic and begins with a fresh look. Anything else may happen between two steps,
 * a death too. Peers are honest and no I/O is hidden, so the checks for those become assertions.
 */

#define COURSE_RUNNING 0
#define COURSE_LEAVING 1
#define COURSE_LEFT 2
#define COURSE_FAILED 3
#define COURSE_PEER_GONE 4

#define TX_TCP 0
#define TX_SWITCHING 1
#define TX_LANE 2
#define TX_RESEND 3
#define TX_DONE 4

#define RX_TCP 0
#define RX_READY 1
#define RX_LANE 2
#define RX_SKIP 3
#define RX_DONE 4

/* Faults to plant, each of which must be caught. */
#define UNCONFIRMED_SWITCH 1
#define RESEND_FROM_RELEASED 2
#define NO_GUARD 3
#define EARLY_FIN 4
#define NO_SKIP 5
#define DOUBT_IGNORED 6
#define NO_ROOM_MADE 7
#define HOLDER_FORGOTTEN 8
#define EARLY_SHUT_READ 9

typedef Machine {
	unsigned course : 3;
	unsigned tx : 3;
	unsigned rx : 3;
	unsigned tcp_sent : 3;
	unsigned tcp_received : 3;
	unsigned tx_switch_offset : 3;
	unsigned resend_from : 3;
	unsigned skip_left : 3;
	unsigned return_mark : 3;
	bit resync_left;
	bit wants_leave;
	bit shut_write;
	bit shut_read;
	bit closed;
	bit shared;
	bit saw_end;
	bit cut;
	bit error;
	bit stopped;
}

Machine machines[2];
#define M machines[me]

#include "world.pml"

#define machine_tcp_left                                                                           \
	(!heard(SWITCH) -> 99                                                                      \
			 : (FAR_LANE.switch_value > M.tcp_received                                 \
				    -> FAR_LANE.switch_value - M.tcp_received : 0))
#define machine_awaits_return                                                                      \
	(M.course == COURSE_LEAVING -> lane_unread > 0                                             \
				     : !is_hung_up && M.tcp_received + leg_unread < M.return_mark)
#define is_closed_everywhere (M.closed && (!M.shared || fault == HOLDER_FORGOTTEN))
#define is_staying (M.course == COURSE_RUNNING && !M.wants_leave && !M.closed && !has_told(CLOSED))
#define lane_is_over (M.course == COURSE_FAILED || M.course == COURSE_PEER_GONE)

inline finish_tx()
{
	M.tx = TX_DONE;
	M.resend_from = 0;
	LEG.aborts = LEG.aborts && is_closed_everywhere && lane_unread && M.course != COURSE_LEFT;
	LEG.fin = LEG.fin || M.shut_write
}

inline machine_reset()
{
	leg_reset();
	LANE.broken = true;
	M.error = true;
	M.course = COURSE_PEER_GONE;
	M.tx = TX_DONE;
	M.rx = RX_DONE
}

/* The course: how the lane's life goes. */

inline guard_kept_bytes()
{
	LEG.aborts = LEG.aborts || (released != LANE.sent && fault != NO_GUARD)
}

inline begin_leaving()
{
	guard_kept_bytes();
	LANE.leave_value = LANE.consumed;
	tell(LEAVE);
	M.course = COURSE_LEAVING
}

inline begin_resending()
{
	M.resend_from = from;
	M.tx = TX_RESEND
}

inline agree_to_leave()
{
	assert(FAR_LANE.leave_value >= released && FAR_LANE.leave_value <= LANE.sent);
	M.course = COURSE_LEFT;
	M.saw_end = M.saw_end && !lane_unread && M.rx == RX_LANE;
	M.return_mark = (lane_unread -> M.tcp_received + RECEIVE_BUFFER : 0);
	M.rx = RX_DONE;
	from = (fault == RESEND_FROM_RELEASED -> released : FAR_LANE.leave_value);
	begin_resending()
}

inline fail_over()
{
	M.course = COURSE_FAILED;
	if
	:: M.tx == TX_LANE || (M.tx == TX_SWITCHING && is_delivered) ->
		M.resync_left = true;
		guard_kept_bytes()
	:: else ->
		/* The reader may be waiting for a header that will never come. */
		in_doubt = in_doubt || M.tx == TX_SWITCHING
	fi;
	from = released;
	begin_resending()
}

inline lose_peer(is_cut)
{
	M.cut = is_cut;
	M.course = COURSE_PEER_GONE;
	if
	:: M.rx == RX_READY && heard(SWITCH) && leg_unread < machine_tcp_left -> leg_take_in()
	:: else
	fi;
	if
	:: M.tx < TX_RESEND -> finish_tx()
	:: else
	fi
}

inline mourn_peer()
{
	resets = released != LANE.sent && !M.saw_end && !is_fully_hung_up;
	if
	:: resets && !leg_unread -> leg_reset()
	:: else
	fi;
	waits = resets && leg_unread;
	lose_peer(waits)
}

inline leave_in_doubt()
{
	if
	:: fault == DOUBT_IGNORED -> fail_over()
	:: else -> M.course = COURSE_FAILED; from = FAR_LANE.leave_value; begin_resending()
	fi
}

#define leg_has_news (is_hung_up || (M.rx == RX_LANE && leg_unread))

inline react_to_leg()
{
	if
	:: !leg_has_news -> moved = false
	:: leg_has_news && lossy -> LANE.broken = true
	:: else -> assert(is_hung_up); mourn_peer()
	fi
}

inline tell_closed()
{
	if
	:: M.closed && M.shut_write && M.saw_end -> leg_drop()
	:: else -> LEG.aborts = M.closed && lane_unread
	fi;
	tell(CLOSED)
}

inline step_shut_both_ways()
{
	if
	:: lane_unread || lossy -> begin_leaving()
	:: else -> tell_closed()
	fi
}

/* Within a d_step, the first option that can run is taken. */
inline step_open()
{
	if
	:: heard(LEAVE) -> begin_leaving()
	:: leg_has_news -> react_to_leg()
	:: is_closed_everywhere -> tell_closed()
	:: M.wants_leave || M.closed -> begin_leaving()
	:: M.shut_read && M.shut_write -> step_shut_both_ways()
	:: else -> moved = false
	fi
}

inline step_running()
{
	if
	:: has_told(CLOSED) && is_delivered -> finish_tx(); M.rx = RX_DONE; M.course = COURSE_LEFT
	:: heard(CLOSED) -> lose_peer(false)
	:: LANE.broken -> fail_over()
	:: has_told(CLOSED) -> moved = false
	:: else -> step_open()
	fi
}

inline step_leaving()
{
	if
	:: heard(LEAVE) && is_delivered -> agree_to_leave()
	:: heard(LEAVE) && LANE.broken -> leave_in_doubt()
	:: heard(CLOSED) -> lose_peer(false)
	:: LANE.broken -> fail_over()
	:: !heard(LEAVE) -> react_to_leg()
	:: else -> moved = false
	fi
}

inline step_course()
{
	if
	:: M.course == COURSE_RUNNING -> step_running()
	:: M.course == COURSE_LEAVING -> step_leaving()
	:: else -> moved = false
	fi
}

/* Sending. */

inline step_tx_tcp()
{
	if
	:: heard(READY) ->
		M.tx_switch_offset = M.tcp_sent;
		LANE.switch_value = M.tcp_sent;
		tell(SWITCH);
		M.tx = TX_SWITCHING
	:: M.shut_write -> M.wants_leave = true
	:: else -> moved = false
	fi
}

inline step_tx_switched()
{
	if
	:: M.tx == TX_SWITCHING && (is_delivered || fault == UNCONFIRMED_SWITCH) &&
	   LEG.length <= window(LEG) ->
		M.tx = TX_LANE
	:: M.shut_write && !has_told(END) -> tell(END); LEG.fin = fault == EARLY_FIN
	:: else -> moved = false
	fi
}

inline step_tx_resend()
{
	if
	:: !M.resync_left && M.resend_from == LANE.sent -> finish_tx()
	:: leg_is_reset -> M.error = M.error || LEG.error; LEG.error = false; finish_tx()
	:: leg_is_full && (!(M.wants_leave || M.closed) || fault == NO_ROOM_MADE) -> moved = false
	:: M.resync_left -> leg_send(RESYNC + M.resend_from); M.resync_left = false
	:: else -> leg_send(M.tx_switch_offset + M.resend_from); M.resend_from++
	fi
}

inline step_tx_done()
{
	if
	:: M.course != COURSE_FAILED || !is_closed_everywhere || M.shut_write -> moved = false
	:: else -> M.shut_write = true; finish_tx()
	fi
}

inline step_tx()
{
	if
	:: M.tx == TX_RESEND -> step_tx_resend()
	:: M.tx == TX_DONE -> step_tx_done()
	:: !is_staying -> moved = false
	:: M.tx == TX_TCP -> step_tx_tcp()
	:: else -> step_tx_switched()
	fi
}

/* Receiving. */

inline step_rx_tcp()
{
	if
	:: is_staying && !programs[me].is_blind -> tell(READY); M.rx = RX_READY
	:: else -> moved = false
	fi
}

inline end_rx()
{
	M.rx = RX_DONE;
	if
	:: M.cut -> leg_reset(); M.error = true
	:: else
	fi
}

inline step_rx_ready()
{
	if
	:: M.course == COURSE_FAILED && is_hung_up && leg_unread < machine_tcp_left ->
		lose_peer(false)
	:: machine_tcp_left && M.course == COURSE_PEER_GONE && is_hung_up ->
		M.cut = M.cut || (!leg_unread && (!M.saw_end || is_fully_hung_up));
		if
		:: leg_unread && (M.cut || leg_unread > machine_tcp_left || lane_unread) ->
			moved = false
		:: else -> end_rx()
		fi
	:: machine_tcp_left -> moved = false
	:: M.tcp_received == FAR_LANE.switch_value -> M.rx = RX_LANE
	:: else -> assert(lossy && !LANE.arrived); LANE.broken = true; M.rx = RX_DONE
	fi
}

inline begin_skipping(header)
{
	assert(from <= LANE.consumed);
	M.skip_left = header + (fault == NO_SKIP -> 0 : LANE.consumed - from);
	M.saw_end = M.saw_end && !lane_unread;
	M.rx = RX_SKIP
}

inline step_rx_resync()
{
	if
	:: !leg_unread && !is_hung_up -> moved = false
	:: has_told(LEAVE) && (leg_unread -> FAR_LEG.bytes[0] < RESYNC : heard(LEAVE)) ->
		from = LANE.leave_value;
		begin_skipping(0)
	:: !leg_unread ->
		/* The peer may have answered into the void, and had nothing to resend. */
		in_doubt = in_doubt || has_told(LEAVE);
		lose_peer(!heard(END) && !is_closed_everywhere)
	:: FAR_LEG.bytes[0] < RESYNC -> assert(!LANE.arrived || has_told(CLOSED)); M.rx = RX_DONE
	:: else -> from = FAR_LEG.bytes[0] - RESYNC; begin_skipping(1)
	fi
}

inline step_rx_skip()
{
	if
	:: M.skip_left && leg_unread -> leg_drop(); M.skip_left--
	:: M.skip_left && !is_hung_up -> moved = false
	:: else -> M.cut = M.skip_left > 0; end_rx()
	fi
}

inline step_rx_last()
{
	if
	:: leg_unread -> assert(lossy); leg_drop()
	:: lane_unread || !is_hung_up -> moved = false
	:: else -> end_rx()
	fi
}

inline step_rx()
{
	if
	:: M.rx <= RX_READY && lane_is_over && (M.rx == RX_TCP || !heard(SWITCH)) ->
		M.cut = M.cut && !leg_unread;
		end_rx()
	:: M.rx == RX_TCP -> step_rx_tcp()
	:: M.rx == RX_READY -> step_rx_ready()
	:: M.rx == RX_LANE && M.course == COURSE_FAILED -> step_rx_resync()
	:: M.rx == RX_LANE && lane_is_over -> step_rx_last()
	:: M.rx == RX_SKIP -> step_rx_skip()
	:: else -> moved = false
	fi
}

inline look()
{
	M.saw_end = M.saw_end || (M.course <= COURSE_LEAVING && heard(END) && !heard(CLOSED)) ||
		    (heard(CLOSED) && is_hung_up && !is_fully_hung_up)
}

#define machine_is_stranded (M.course == COURSE_PEER_GONE && is_hung_up && M.rx != RX_DONE)

#define machine_is_finished                                                                        \
	(M.tx == TX_DONE &&                                                                        \
	 (M.rx == RX_DONE                                                                          \
		  -> !M.shut_read || is_closed_everywhere || !machine_awaits_return ||             \
			     fault == EARLY_SHUT_READ                                              \
		  : M.closed && (M.course == COURSE_PEER_GONE                                      \
					 -> !M.shared || is_hung_up                                \
					 : !M.shared && M.rx == RX_READY && leg_unread)))

inline machine_stop()
{
	M.stopped = true;
	if
	:: is_closed_everywhere ->
		LEG.aborts = LEG.aborts || (M.course == COURSE_PEER_GONE && lane_unread)
	:: else -> LEG.shut_read = M.shut_read || (M.saw_end && M.rx == RX_DONE)
	fi;
	if
	:: M.closed && !M.shared -> leg_close()
	:: has_told(CLOSED) && lane_unread -> leg_reset()
	:: else
	fi;
	lane_destroy()
}

/* One turn of machine_run()'s loop, or else the stop that follows it. Sets `moved`. */
inline machine_step()
{
	moved = !M.stopped;
	if
	:: moved ->
		look();
		step_course();
		if :: !moved -> moved = true; step_rx() :: else fi;
		if :: !moved -> moved = true; step_tx() :: else fi;
		if :: !moved && machine_is_finished -> moved = true; machine_stop() :: else fi
	:: else
	fi
}

#include "program.pml"
