// Draws the blocks of blocks.py.
#let sheet = json(bytes(sys.inputs.layout))

#let ink = rgb("#1a2030")
#let muted = rgb("#586174")
#let hairline = 0.5pt + rgb("#dce0e8")
#let sunken = rgb("#f2f4f8")
#let accent = rgb("#3556d4")
#let tones = (
  met: (rgb("#14713d"), rgb("#e8f6ed")),
  missed: (rgb("#b4231d"), rgb("#fdeeec")),
  inconclusive: (rgb("#855700"), rgb("#fdf5e0")),
)
#let tone(verdict) = tones.at(verdict, default: (ink, sunken))
#let gutter = 16pt

#set document(title: "AI factsheet: " + sheet.title)
#set text(font: ("Noto Sans", "Noto Sans CJK JP", "DejaVu Sans Mono"), size: 8pt, fill: ink, ligatures: false)
#set par(leading: 0.5em, spacing: 0.75em)
#set block(spacing: 0.95em)
#set page(
  paper: sheet.paper,
  margin: (x: 14mm, top: 13mm, bottom: 15mm),
  footer: context text(size: 6.5pt, fill: muted)[
    #sheet.footer#if sheet.is_simulated [. Simulated] #h(1fr) #counter(page).display("1 of 1", both: true)
  ],
)
#show heading.where(level: 1): set text(size: 12pt, weight: 700)
#show heading.where(level: 2): it => block(
  width: 100%, above: 1.5em, below: 0.8em, inset: (bottom: 3.5pt), stroke: (bottom: 0.8pt + accent), sticky: true,
  text(size: 9.5pt, weight: 700, fill: accent, it.body),
)
// A long path or word may break anywhere, with nothing added to the text that is copied.
#show regex("[!-~]{36,}"): it => it.text.clusters().chunks(4).map(part => box(part.join())).join()

#let small(body) = text(size: 6.5pt, fill: muted, body)

#let draw-table(it) = table(
  columns: range(it.headings.len()).map(place => {
    if it.text_columns == 1 { if place == 0 { 1fr } else { auto } }
    else if place == 1 or (place > 1 and place < it.text_columns - 1) { 1fr } else { auto }
  }),
  align: (place, _) => if place < it.text_columns { left } else { right },
  stroke: (_, row) => (bottom: hairline),
  inset: (place, _) => (left: if place == 0 { 0pt } else { 11pt }, right: 0pt, y: 3.2pt),
  table.header(..it.headings.map(heading => text(size: 6.8pt, weight: 600, fill: muted, heading))),
  ..it.rows.flatten().map(cell => table.cell(breakable: cell.text.len() > 400, {
    text(fill: tone(cell.verdict).first(), weight: if cell.verdict == "" { 400 } else { 700 }, cell.text)
    if cell.note != "" { linebreak(); small(cell.note) }
  })),
)

// Cells, and not blocks, so that the tiles of a row are equally tall.
#let draw-tiles(tiles) = {
  let rows = calc.ceil(tiles.len() / 5)
  grid(columns: (1fr,) * calc.ceil(tiles.len() / rows), gutter: 5pt, inset: (x: 8pt, y: 6pt), ..tiles.map(tile => {
    let (strong, wash) = tone(if tile.status == none { "" } else { tile.status.verdict })
    grid.cell(fill: wash, stack(
      spacing: 4.5pt,
      text(size: 7.2pt, fill: muted, tile.label),
      text(size: 12pt, weight: 700, tile.figure) + if tile.status != none {
        [ ] + h(1fr) + box(text(size: 7.2pt, weight: 700, fill: strong, tile.status.text))
      },
      small(tile.notes.filter(note => note != "").map(box).join(" · ", default: "")),
    ))
  }))
}

#let draw(it) = {
  if it.kind == "text" and it.tone == "warning" {
    let (strong, wash) = tones.inconclusive
    block(width: 100%, fill: wash, inset: 4pt, stroke: (left: 1.5pt + strong), text(size: 7.2pt, it.text))
  } else if it.kind == "text" {
    block(if it.tone == "muted" { text(size: 7pt, fill: muted, it.text) } else { it.text })
  } else if it.kind == "code" {
    block(width: 100%, fill: sunken, inset: 4pt, radius: 2pt, {
      show regex("--[a-z-]+"): box
      small(it.label); linebreak(); text(font: ("DejaVu Sans Mono", "Noto Sans"), size: 6.8pt, it.text)
    })
  } else if it.kind == "facts" {
    let cells = it.rows.map(((label, value)) => (text(fill: muted, label), value)).flatten()
    grid(columns: (54pt, 1fr), column-gutter: 6pt, row-gutter: 5.5pt, ..cells)
  } else if it.kind == "tiles" {
    draw-tiles(it.tiles)
  } else if it.kind == "table" {
    draw-table(it)
  } else {
    block(breakable: false, {
      block(below: 5pt, text(weight: 600, it.title))
      image(bytes(it.svg), format: "svg", width: 100%, alt: it.title)
    })
  }
}

#let section(it) = {
  heading(level: 2, it.title)
  let column(blocks) = blocks.map(draw).join()
  if it.beside.len() == 0 { column(it.blocks) } else {
    grid(columns: (1fr, 1fr), column-gutter: gutter, column(it.blocks), column(it.beside))
  }
}

#let opening = {
  let it = sheet.opening
  let violet = rgb("#9350c4")
  grid(columns: (auto, 1fr), column-gutter: gutter, align: (left, right),
    text(size: 7.5pt, weight: 700, fill: accent)[AI FACTSHEET], text(fill: muted, sheet.subtitle))
  block(above: 7pt, below: 10pt, grid(columns: (1fr, auto), column-gutter: gutter, align: horizon, heading(level: 1, sheet.title), {
    if sheet.is_simulated { box(stroke: 1pt + violet, radius: 8pt, inset: (x: 8pt, y: 4pt), text(weight: 700, fill: violet)[simulated]) }
  }))
  let (strong, wash) = tones.at(it.verdict, default: (accent, sunken))
  block(width: 100%, fill: wash, stroke: (left: 3pt + strong), inset: (x: 12pt, y: 11pt), {
    block(below: 9pt, text(size: if it.sentence.len() > 130 { 11.5pt } else { 15pt }, weight: 700, it.sentence))
    for remark in it.remarks { block(above: 6pt, below: 0pt, remark) }
  })
  if it.figures.len() > 0 {
    block(above: 12pt, below: 11pt, grid(
      columns: (1fr,) * it.figures.len(), inset: (x: 12pt, y: 1pt), stroke: (place, _) => if place > 0 { (left: hairline) },
      ..it.figures.map(tile => stack(
        spacing: 7pt,
        text(size: 8.5pt, weight: 600, tile.label),
        text(size: if tile.figure.len() > 13 { 13pt } else { 20pt }, weight: 700, tile.figure),
        text(size: 7.2pt, fill: muted, tile.notes.first()),
      )),
    ))
    block(width: 100%, stroke: (top: hairline), inset: (x: 12pt, top: 7pt))[*Not tried:* #it.not_tried]
  }
}

#let front = for row in sheet.front {
  block(above: 12pt, grid(columns: (1fr,) * row.len(), column-gutter: gutter, ..row.map(section)))
}

// The first page stands alone, so what would overflow it is set a little smaller. The opening keeps its size.
#layout(room => {
  let top-height = measure(opening, width: room.width).height + 16pt
  let fits(share) = top-height + measure(front, width: room.width / share).height * share <= room.height
  let share = range(100, 40, step: -2).map(percent => percent / 100).find(fits)
  opening
  if share == none { front } else {
    place(top + left, dy: top-height, scale(share * 100%, origin: top + left, reflow: true, block(width: room.width / share, front)))
  }
})
#pagebreak()
#sheet.details.map(section).join()
#v(0.8em)
#layout(room => {
  let closing = section(sheet.closing)
  block(breakable: measure(closing, width: room.width).height > room.height, closing)
})
