/*
 * The switch machine: preload/lease/machine.h, with the same names and in the same order. world.pml
 * has the lane and the TCP leg, booking.pml one lease after another, and program.pml the calls and
 * the claims.
 *
 * A step acts on the last look, however old that is. Anything may happen between a look and a step,
 * or between two steps, a death too. Peers are honest and no I/O is hidden, so the checks for those
 * become assertions. In a d_step the first option that can be taken is, so `::` reads as `else if`.
 */

#define COURSE_RUNNING 0
#define COURSE_LEAVING 1
#define COURSE_FOLLOWING 2
#define COURSE_LEFT 3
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
#define NEWS_BEFORE_DELIVERY 1
#define POSITION_BEFORE_FOLLOW 2
#define NO_GUARD 3
#define NO_GUARDING_HEADER 4
#define HEADER_BEFORE_REACHED 5
#define EARLY_FIN 6
#define NO_SKIP 7
#define DOUBT_IGNORED 8
#define NO_ROOM_MADE 9
#define HOLDER_FORGOTTEN 10
#define EARLY_SHUT_READ 11
#define UNSURE_REPORT 12
#define LEADER_WAITS 13
#define NO_EPOCHS 14
#define UNREAD_KEPT 15
#define EARLY_RENEW 16
#define NO_LOOK_AFTER_SEND 17
#define CREDIT_FORGOTTEN 18
#define RESEND_DROPPED 19
#define ERROR_USED_UP 20
#define COPY_KEPT_TOO_LONG 21
#define NO_PROBES 22
#define FIN_OVERTAKES 23

typedef Wishes {
	bit leave;
	bit hand_over; /* `hands_over` in C; a macro has that name here */
	bit forsakes;
	bit shut_write;
	bit shut_read;
	bit closed;
	bit shared;
	bit is_blind; /* the opposite of may_switch_rx */
}

typedef Machine {
	unsigned course : 3;
	unsigned tx : 3;
	unsigned rx : 3;
	unsigned news : 9;
	bit is_broken;
	bit pollin;
	bit is_hung_up;
	bit pollhup;
	bit pollerr;
	bit is_delivered;
	unsigned told : 9;
	bit saw_end;
	bit cut;
	unsigned tx_start : 2;
	unsigned resend_from : 2;
	bit resync_left;
	bit sent_fin;
	unsigned rx_start : 2;
	bit reached_is_delivered;
	bit leads;
	unsigned reported : 2;
	unsigned surely_reported : 2;
	unsigned consumed_at_break : 2;
	unsigned next_on_leg : 3; /* plus one, for the header */
	unsigned return_mark : 4;
}

Wishes wishes[2];
Machine machines[2];
#define W wishes[me]
#define M machines[me]

#include "world.pml"

#define heard(note) has(M.news, note)
#define has_told(note) has(M.told, note)

inline tell(note)
{
	assert(!has_told(note));
	M.told = M.told | 1 << note;
	M.is_delivered = false;
	post(note)
}

#define kept_from (released < M.tx_start -> M.tx_start : released)
#define keeps_bytes (kept_from != LANE.sent)
#define machine_tcp_left                                                                           \
	(!heard(SWITCH) -> 99                                                                      \
			 : (FAR_LANE.switch_value > LEG.received                                   \
				    -> FAR_LANE.switch_value - LEG.received : 0))
#define is_closed_everywhere (W.closed && (!W.shared || fault == HOLDER_FORGOTTEN))
#define hands_over (W.hand_over || W.closed || (W.shut_read && W.shut_write))
#define has_left_lane (W.forsakes || W.closed)
#define machine_reads_lane (M.rx == RX_LANE || (M.rx == RX_SKIP && !hands_over))
#define machine_awaits_return                                                                      \
	(M.rx == RX_SKIP -> lane_unread > 0                                                        \
			  : !M.is_hung_up && LEG.received + leg_unread < M.return_mark)

#define leg_pollin (leg_unread > 0 && M.rx == RX_LANE && M.course == COURSE_RUNNING)
#define leg_pollhup (leg_is_reset || (LEG.fin && leg_has_hung_up))
#define machines_news (LANE.news & ~(1 << RENEW))

inline look_at_leg()
{
	M.pollin = leg_pollin;
	M.is_hung_up = leg_has_hung_up;
	M.pollhup = leg_pollhup;
	M.pollerr = LEG.error
}

#define must_abort                                                                                 \
	(is_closed_everywhere && lane_unread && !(W.shut_write && M.saw_end) &&                    \
	 (M.rx != RX_DONE || has_told(CLOSED) || LEG.received < M.return_mark))

inline send_fin()
{
	M.sent_fin = true;
	LEG.fin = LEG.fin || !leg_is_reset
}

inline finish_tx()
{
	M.tx = TX_DONE;
	M.resend_from = 0;
	LEG.aborts = must_abort
}

inline machine_reset()
{
	leg_reset();
	lane_abandon();
	LEG.own_error = true;
	M.course = COURSE_PEER_GONE;
	M.tx = TX_DONE;
	M.rx = RX_DONE
}

/* The course: how the lease goes, and how it ends. */

inline report_consumed()
{
	M.reported = LANE.consumed;
	M.is_delivered = false;
	post(REPORT + LANE.consumed)
}

inline guard_kept_bytes()
{
	LEG.aborts = LEG.aborts || (keeps_bytes && fault != NO_GUARD)
}

inline begin_leaving()
{
	guard_kept_bytes();
	report_consumed();
	M.surely_reported = M.reported;
	tell(LEAVE);
	M.course = COURSE_LEAVING
}

inline begin_following()
{
	guard_kept_bytes();
	M.resend_from = (fault == POSITION_BEFORE_FOLLOW -> kept_from : 0);
	tell(FOLLOW);
	M.course = COURSE_FOLLOWING
}

inline begin_resending(with_header)
{
	M.course = COURSE_LEFT;
	if
	:: M.tx == TX_TCP
	:: M.tx != TX_TCP && with_header -> M.resync_left = true
	:: else -> LANE.resend_value = from; tell(RESEND)
	fi;
	M.resend_from = from;
	M.tx = TX_RESEND
}

inline resend_unasked(with_header)
{
	holds = heard(REACHED) || fault == HEADER_BEFORE_REACHED;
	from = (holds -> kept_from : M.tx_start);
	begin_resending((holds && with_header))
}

inline lead()
{
	M.leads = true;
	resend_unasked((lossy || (lane_unread && fault != NO_GUARDING_HEADER)))
}

inline fail_over()
{
	guard_kept_bytes();
	resend_unasked(true)
}

inline lose_peer(is_cut)
{
	M.cut = is_cut;
	M.course = COURSE_PEER_GONE;
	FAR_LEG.is_taken_in = FAR_LEG.is_taken_in ||
			      (M.rx == RX_READY && heard(SWITCH) && leg_unread < machine_tcp_left);
	if
	:: M.tx < TX_RESEND -> finish_tx()
	:: else
	fi
}

inline mourn_peer()
{
	resets = keeps_bytes && !M.saw_end && !M.pollhup;
	waits = resets && leg_unread;
	if
	:: resets && !waits -> leg_reset()
	:: else
	fi;
	lose_peer(waits)
}

inline abandon_lane()
{
	lane_abandon();
	M.news = machines_news;
	M.consumed_at_break = LANE.consumed;
	M.is_broken = true
}

inline react_to_leg()
{
	if
	:: lossy -> abandon_lane()
	:: else -> assert(M.is_hung_up); mourn_peer()
	fi
}

inline leg_prevent_reset()
{
	LEG.aborts = false;
	do
	:: leg_unread -> leg_drop()
	:: else -> break
	od;
	skip
}

inline tell_closed()
{
	if
	:: W.closed && W.shut_write && M.saw_end -> leg_prevent_reset()
	:: else -> LEG.aborts = LEG.aborts || (W.closed && lane_unread)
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

inline step_open()
{
	if
	:: M.is_hung_up || (M.rx == RX_LANE && M.pollin) -> react_to_leg()
	:: is_closed_everywhere -> tell_closed()
	:: W.leave || W.closed -> begin_leaving()
	:: W.shut_read && W.shut_write -> step_shut_both_ways()
	:: else -> moved = false
	fi
}

inline step_running()
{
	if
	:: heard(LEAVE) -> begin_following()
	:: has_told(CLOSED) && M.is_delivered -> M.rx = RX_DONE; M.course = COURSE_LEFT; finish_tx()
	:: heard(CLOSED) -> lose_peer(false)
	:: M.is_broken -> fail_over()
	:: !has_told(CLOSED) -> step_open()
	:: else -> moved = false
	fi
}

inline step_leaving()
{
	if
	:: heard(CLOSED) ->
		if
		:: M.tx != TX_TCP -> LANE.resend_value = LANE.sent; tell(RESEND)
		:: else
		fi;
		lose_peer(false)
	:: heard(LEAVE) -> begin_following()
	:: (M.is_delivered && fault != LEADER_WAITS) || heard(FOLLOW) -> lead()
	:: M.is_broken -> fail_over()
	:: else -> moved = false
	fi
}

inline step_following()
{
	if
	:: !M.is_delivered && !M.is_broken -> moved = false
	:: else ->
		from = (fault == POSITION_BEFORE_FOLLOW -> M.resend_from : kept_from);
		begin_resending(false)
	fi
}

inline step_course()
{
	if
	:: M.course == COURSE_RUNNING -> step_running()
	:: M.course == COURSE_LEAVING -> step_leaving()
	:: M.course == COURSE_FOLLOWING -> step_following()
	:: else -> moved = false
	fi
}

#define is_staying (M.course == COURSE_RUNNING && !has_told(CLOSED))

/* Sending. */

inline step_tx_tcp()
{
	if
	:: heard(READY) -> LANE.switch_value = LEG.sent; tell(SWITCH); M.tx = TX_SWITCHING
	:: W.shut_write -> begin_leaving()
	:: else -> moved = false
	fi
}

#define needs_guard (M.tx == TX_LANE && (lossy || M.rx != RX_LANE))

inline step_tx_switched()
{
	if
	:: M.tx == TX_SWITCHING && (heard(REACHED) || LEG.length <= window(LEG)) -> M.tx = TX_LANE
	:: needs_guard != LEG.aborts -> LEG.aborts = needs_guard
	:: W.shut_write && !has_told(END) -> tell(END); LEG.fin = fault == EARLY_FIN
	:: else -> moved = false
	fi
}

/* A byte at a time, so that a death can come between any two. */
inline step_tx_resend()
{
	if
	:: !M.resync_left && M.resend_from == LANE.sent -> finish_tx()
	:: leg_is_reset ->
		LEG.error = LEG.error && fault != ERROR_USED_UP;
		look_at_leg();
		finish_tx()
	:: leg_is_full && (!hands_over || fault == NO_ROOM_MADE) -> moved = false
	:: M.resync_left -> leg_send(HEADER + M.resend_from); M.resync_left = false; look_at_leg()
	:: else -> leg_send(LANE.bytes[M.resend_from]); M.resend_from++; look_at_leg()
	fi
}

#define lingers (is_closed_everywhere && M.course == COURSE_LEFT && M.rx != RX_DONE && !must_abort)

inline step_tx_done()
{
	if
	:: M.sent_fin || !(W.shut_write || lingers) -> moved = false
	:: else -> send_fin()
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

inline end_rx()
{
	M.rx = RX_DONE;
	if
	:: M.cut -> leg_reset(); LEG.own_error = true
	:: else
	fi
}

inline return_to_leg()
{
	M.return_mark = (lane_unread && heard(SWITCH) -> LEG.received + RECEIVE_BUFFER : 0);
	M.saw_end = M.saw_end && !lane_unread && M.rx >= RX_LANE;
	M.rx = RX_DONE
}

#define is_owed_the_rest                                                                           \
	(M.course == COURSE_LEFT && M.tx == TX_DONE &&                                             \
	 (M.leads || (has_told(LEAVE) && heard(FOLLOW))) && !(M.is_hung_up && !heard(FOLLOW)) &&   \
	 (fault == UNSURE_REPORT -> M.reported : M.surely_reported) == LANE.consumed)
#define copy_is_unsafe                                                                             \
	(hands_over && (heard(FOLLOW) || LEG.heirs_received) && fault != COPY_KEPT_TOO_LONG)
#define may_let_lane_go (is_owed_the_rest && (has_left_lane || !lane_unread || copy_is_unsafe))

inline step_rx_tcp()
{
	if
	:: M.course >= COURSE_LEFT -> M.cut = M.cut && !leg_unread; M.saw_end = false; end_rx()
	:: !is_staying || W.is_blind -> moved = false
	:: else -> tell(READY); M.rx = RX_READY
	fi
}

inline step_rx_short()
{
	if
	:: !heard(SWITCH) -> M.cut = M.cut && !leg_unread; end_rx()
	:: !M.is_hung_up -> moved = false
	:: leg_unread && (M.cut || leg_unread > machine_tcp_left || lane_unread) -> moved = false
	:: else -> M.cut = M.cut || (!leg_unread && (!M.saw_end || M.pollhup)); end_rx()
	fi
}

#define peer_resends (heard(LEAVE) || heard(FOLLOW) || M.is_broken)

inline step_rx_ready()
{
	if
	:: M.course == COURSE_PEER_GONE && machine_tcp_left -> step_rx_short()
	:: M.course == COURSE_LEFT && (peer_resends || may_let_lane_go) -> return_to_leg()
	:: M.course == COURSE_LEFT && M.is_hung_up && !lossy -> lose_peer(false)
	:: M.course == COURSE_LEFT && M.is_hung_up -> abandon_lane()
	:: machine_tcp_left || (peer_resends && M.course != COURSE_PEER_GONE) -> moved = false
	:: LEG.received == FAR_LANE.switch_value ->
		if
		:: M.course != COURSE_PEER_GONE -> tell(REACHED)
		:: else
		fi;
		M.rx = RX_LANE
	:: else -> assert(lossy && M.course != COURSE_PEER_GONE); abandon_lane()
	fi
}

inline begin_skipping(header)
{
	assert(from >= M.rx_start && from <= LANE.consumed);
	M.next_on_leg = (fault == NO_SKIP -> LANE.consumed : from) + 1 - header;
	M.rx = RX_SKIP
}

#define was_followed (M.leads || heard(FOLLOW) || (M.reached_is_delivered && !heard(LEAVE)))
#define is_sure (M.surely_reported == (fault == CREDIT_FORGOTTEN -> M.reported : M.consumed_at_break))

inline skip_bare_bytes()
{
	if
	:: has_told(CLOSED) -> M.rx = RX_DONE
	:: !has_told(LEAVE) ->
		assert(heard(LEAVE) || !M.reached_is_delivered);
		from = M.rx_start;
		begin_skipping(0)
	:: (is_sure && (was_followed || M.surely_reported == M.rx_start)) || fault == DOUBT_IGNORED ->
		from = M.surely_reported;
		begin_skipping(0)
	:: else -> in_doubt = has_broken; machine_reset()
	fi
}

#define resend_note_may_come                                                                       \
	(lossy && !M.is_broken && (heard(LEAVE) || heard(FOLLOW)) && fault != FIN_OVERTAKES)

inline step_rx_resync()
{
	if
	:: leg_unread && FAR_LEG.bytes[0] >= HEADER ->
		from = FAR_LEG.bytes[0] - HEADER;
		begin_skipping(1)
	:: resend_note_may_come || (!M.is_hung_up && (!leg_unread || !M.is_broken)) -> moved = false
	:: !M.is_broken && lossy -> abandon_lane()
	:: leg_unread && M.is_broken -> skip_bare_bytes()
	:: else -> lose_peer(false)
	fi
}

inline step_rx_left()
{
	if
	:: heard(RESEND) && has_told(CLOSED) && FAR_LANE.resend_value > LANE.consumed ->
		M.rx = RX_DONE
	:: heard(RESEND) -> from = FAR_LANE.resend_value; begin_skipping(0)
	:: may_let_lane_go -> return_to_leg()
	:: (M.leads || heard(FOLLOW)) && M.is_broken -> skip_bare_bytes()
	:: else -> step_rx_resync()
	fi
}

inline step_rx_report()
{
	if
	:: !has_told(LEAVE) || heard(FOLLOW) || (M.is_broken && lossy) -> moved = false
	:: M.reported != LANE.consumed -> report_consumed()
	:: M.is_delivered && M.surely_reported != M.reported -> M.surely_reported = M.reported
	:: else -> moved = false
	fi
}

#define has_caught_up (M.next_on_leg == LANE.consumed + 1)

inline step_rx_skip()
{
	if
	:: !has_caught_up && leg_unread -> leg_skip(); M.next_on_leg++
	:: machine_reads_lane && lane_unread && (!has_caught_up || leg_unread < lane_unread) ->
		moved = false
	:: !has_caught_up && !M.is_hung_up -> moved = false
	:: else -> M.cut = !has_caught_up && !is_closed_everywhere; return_to_leg(); end_rx()
	fi
}

inline step_rx_last()
{
	if
	:: leg_unread -> leg_skip(); assert(lossy || has_told(LEAVE) || heard(LEAVE))
	:: lane_unread || !M.is_hung_up -> moved = false
	:: else ->
		LEG.error = LEG.error && !(M.saw_end && M.is_broken && !heard(CLOSED));
		end_rx()
	fi
}

inline step_rx()
{
	if
	:: M.rx == RX_TCP -> step_rx_tcp()
	:: M.rx == RX_READY -> step_rx_ready()
	:: M.rx == RX_LANE && M.course == COURSE_PEER_GONE -> step_rx_last()
	:: M.rx == RX_LANE ->
		step_rx_report();
		if
		:: !moved && M.course == COURSE_LEFT -> moved = true; step_rx_left()
		:: else
		fi
	:: M.rx == RX_SKIP -> step_rx_skip()
	:: else -> moved = false
	fi
}

/* To see the delivery sooner than the news is the same as an acknowledgement that comes later. */
inline look_at_lane()
{
	holds = !M.is_delivered && !LANE.awaits_delivery;
	M.is_delivered = M.is_delivered || holds;
	M.reached_is_delivered = M.reached_is_delivered || (holds && has_told(REACHED));
	M.news = (holds && fault == NEWS_BEFORE_DELIVERY -> M.news : machines_news);
	M.consumed_at_break = (LANE.broken && !M.is_broken -> LANE.consumed : M.consumed_at_break);
	M.is_broken = LANE.broken;
	M.saw_end = M.saw_end || (M.course == COURSE_RUNNING && heard(END) && !heard(CLOSED)) ||
		    (heard(CLOSED) && M.course != COURSE_LEFT && M.is_hung_up && !M.pollhup)
}

inline check_invariants()
{
	assert((M.tx >= TX_RESEND) == (M.course >= COURSE_LEFT));
	assert(M.rx < RX_SKIP || M.course >= COURSE_LEFT);
	assert(M.tx != TX_LANE || heard(READY));
	assert(M.rx != RX_LANE || heard(SWITCH));
	assert(!M.leads || has_told(LEAVE));
	assert(!M.sent_fin || M.tx == TX_DONE);
	assert(M.surely_reported <= M.reported)
}

inline machine_start()
{
	M.tx_start = LANE.sent;
	M.rx_start = LANE.consumed
}

#define may_stop_lingering (lingers && M.sent_fin && LEG.length <= window(LEG))

inline machine_stop_lingering()
{
	M.rx = RX_DONE
}

#define machine_is_released                                                                        \
	(M.tx == TX_DONE && (M.rx == RX_DONE || (M.rx != RX_SKIP && is_owed_the_rest)))
#define machine_is_stranded (M.course == COURSE_PEER_GONE && M.is_hung_up && M.rx != RX_DONE)
#define machine_may_wait_in_vain                                                                   \
	(hands_over && !is_closed_everywhere && M.is_broken && M.course == COURSE_LEFT &&          \
	 M.rx == RX_LANE && (has_told(LEAVE) || heard(LEAVE) || !M.reached_is_delivered))
#define owes_resend_note                                                                           \
	(has_told(RESEND) && !M.is_delivered && !M.is_broken && fault != RESEND_DROPPED)
#define machine_is_finished                                                                        \
	(M.tx == TX_DONE && !owes_resend_note &&                                                   \
	 (M.rx == RX_DONE                                                                          \
		  -> !W.shut_read || has_left_lane || !machine_awaits_return ||                    \
			     fault == EARLY_SHUT_READ                                              \
		  : (M.course == COURSE_PEER_GONE -> W.closed && (!W.shared || M.is_hung_up)       \
						   : must_abort)))

inline machine_stop()
{
	LEG.aborts = must_abort;
	if
	:: is_closed_everywhere
	:: else ->
		LEG.shut_read = (W.shut_read && (!machine_awaits_return || fault == EARLY_SHUT_READ)) ||
				(M.saw_end && M.rx == RX_DONE);
		if
		:: has_told(CLOSED) && lane_unread -> leg_reset()
		:: else
		fi
	fi
}

#define machine_needs_probes(m)                                                                    \
	(fault != NO_PROBES &&                                                                     \
	 (m.course != COURSE_RUNNING                                                               \
		  -> m.course != COURSE_PEER_GONE && m.rx != RX_DONE                               \
		  : m.tx != TX_TCP && (m.rx != RX_LANE || !has(m.news, REACHED))))

#include "booking.pml"
#include "program.pml"
