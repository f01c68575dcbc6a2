// The PDF layout of the blocks in document.py. document.html is its counterpart.
#let (document: report, gap_mm) = json("content.json")
#let accent = rgb("#1f3a5f")
#let muted = luma(85)

// Without a date, equal content gives an equal file.
#set document(title: report.title, date: none)
// Other scripts fall back to the system's fonts.
#set text(font: ("DejaVu Sans", "Noto Sans CJK JP"), size: 7.8pt, fill: luma(26))
#set par(spacing: 2.4mm, leading: 0.55em)
#set block(spacing: 2.4mm)
// A file name has no spaces to wrap at.
#show regex("[!-~]{20,}"): word => word.text.clusters().chunks(5).map(part => box(part.join())).join()

#set page(paper: "a4", margin: (x: (210 - report.width_mm) / 2 * 1mm, top: 12mm, bottom: 15mm))
#set page(footer: context text(6.8pt, muted, grid(
  columns: (1fr, auto),
  column-gutter: 6mm,
  report.title,
  [#report.notice #h(4mm) #counter(page).display("1 / 1", both: true)],
)))
#set page(width: report.width_mm * 1mm, height: auto, margin: 0mm, footer: none) if report.is_figure

#let render-picture(picture) = image(picture.source, width: picture.width_mm * 1mm)

#let render-callout(body, colour, fill) = block(
  width: 100%, inset: (x: 2.5mm, y: 2mm), fill: fill, stroke: (left: 1mm + colour), body,
)

#let text-styles = (
  body: body => block(body),
  heading: body => block(above: 4mm, sticky: true, text(9pt, accent, weight: "bold", body)),
  lead: body => block(above: 3.5mm, below: 3mm, text(11pt, accent, weight: "bold", body)),
  small: body => block(text(6.8pt, muted, body)),
  warning: body => render-callout(body, rgb("#c25e00"), rgb("#fff1dc")),
  comment: body => render-callout(body, accent, rgb("#eef2f7")),
)

#let render-table(item) = {
  let alignments = item.alignments.clusters()
  set text(size: 7.2pt) if alignments.len() > 5
  // A short table of text stays on one page.
  show table: block.with(breakable: item.rows.len() > 20 or item.rows.flatten().any(cell => type(cell) != str))
  table(
    columns: alignments.map(letter => (w: 1fr, n: 19mm).at(letter, default: auto)),
    align: alignments.map(letter => horizon + if letter in "rn" { right } else { left }),
    inset: (x: 1.2mm, y: 1mm),
    stroke: (_, row) => (bottom: 0.15mm + if row == 0 and item.header != () { muted } else { luma(204) }),
    ..if item.header != () { (table.header(..item.header.map(strong)),) },
    ..item.rows.flatten().map(cell => if type(cell) == str { cell } else {
      table.cell(breakable: false, render-picture(cell))
    }),
  )
}

#let render-legend-entry(entry) = box({
  let height = if entry.shape == "line" { 0.7mm } else { 2.3mm }
  box(
    width: 3.5mm, height: height, baseline: height / 2 - 0.85mm,
    fill: rgb(..entry.colour), stroke: 0.15mm + muted,
  )
  h(1.2mm) + entry.name + h(2.5mm)
})

#let render-blocks(items) = for item in items {
  if item.kind == "Text" {
    text-styles.at(item.style)(item.text)
  } else if item.kind == "Figure" {
    block(breakable: false, {
      render-picture(item.picture)
      if item.caption != "" { block(above: 1.2mm, text(6.8pt, muted, item.caption)) }
    })
  } else if item.kind == "Table" {
    render-table(item)
  } else if item.kind == "Legend" {
    block(text(6.8pt, item.entries.map(render-legend-entry).join(" ")))
  } else if item.kind == "Columns" {
    grid(
      columns: (1fr,) * item.columns.len(),
      column-gutter: gap_mm * 1mm,
      ..item.columns.map(render-blocks),
    )
  }
}

#if report.is_figure {
  // The pictures start at the page's corner, so that rasterising does not resample them.
  set text(top-edge: "ascender")
  render-blocks(report.blocks.filter(item => item.kind == "Columns"))
  block(inset: (x: 2mm, bottom: 2mm), render-blocks(report.blocks.filter(item => item.kind != "Columns")))
} else {
  block(width: 100%, inset: (bottom: 2mm), stroke: (bottom: 0.4mm + accent), {
    block(text(13pt, accent, weight: "bold", report.title))
    grid(columns: (1fr, auto), column-gutter: 6mm, report.subtitle, strong(report.notice))
  })
  render-blocks(report.blocks)
}
